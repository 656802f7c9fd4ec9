"""Payloads on disk until every sink has them, and the workers that send them."""
