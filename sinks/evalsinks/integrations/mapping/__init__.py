"""From other runners' results to samples. A live hook and an importer share one mapping, so they agree."""
