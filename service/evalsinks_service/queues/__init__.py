"""Where accepted payloads wait: the outbox on one machine, or NATS JetStream on many."""
