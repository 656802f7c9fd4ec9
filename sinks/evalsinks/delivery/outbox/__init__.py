"""Payloads on disk until every sink has them, and the lanes that send them."""
