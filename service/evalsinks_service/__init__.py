"""The command line and the service, built on the `evalsinks` library."""
