"""Live runs: their journals, their batches and reports, and their recovery."""
