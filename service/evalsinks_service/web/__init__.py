"""The service's pages, rendered on the server. They run no script."""
