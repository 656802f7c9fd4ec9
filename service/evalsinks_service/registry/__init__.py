"""The report registry. The command line, the HTTP API and the pages all call the functions here, which block."""
