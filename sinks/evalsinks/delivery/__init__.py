"""From a sealed payload to every sink: the outbox, its workers and live runs. It knows `Sink` objects, not URLs."""
