"""From a request's bytes to sealed payloads in the queue. It knows nothing of HTTP."""
