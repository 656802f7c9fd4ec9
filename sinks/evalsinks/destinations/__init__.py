"""The built-in sinks, and the URLs that name them."""
