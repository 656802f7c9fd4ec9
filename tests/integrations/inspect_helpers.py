import os
from pathlib import Path

ROOT = Path(__file__).parents[2]


def environment(folder, **variables):
    """For a process that runs Inspect: none of the developer's settings, and all state under the folder."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("EVALSINKS_", "INSPECT_", "AWS_", "OTEL_"))}
    kept |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_CONFIG_FILE": os.devnull}
    return kept | {"XDG_DATA_HOME": f"{folder}/data", "EVALSINKS_STATE_DIR": f"{folder}/state", **variables}
