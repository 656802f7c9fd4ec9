"""Many machines: replicas publish sealed payloads to NATS JetStream, and workers deliver them."""
