"""The gate: everything that leaves the process is first projected, scrubbed and sealed here."""
