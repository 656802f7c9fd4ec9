"""From a sealed payload to every sink: the outbox, lanes and live runs. It knows `Sink` objects, not URLs."""
