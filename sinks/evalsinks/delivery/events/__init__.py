"""From `emit` to the outbox: a buffer in memory, then a spool in the state folder, then an object."""
