"""The HTTP API. `routes.py` has the one table of routes and the roles that they need."""
