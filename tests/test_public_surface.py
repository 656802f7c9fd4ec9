import subprocess
import sys

import evalsinks

HEAVY = ("botocore", "aiobotocore", "aiohttp", "google.protobuf", "grpc", "duckdb", "pandas", "numpy", "opentelemetry")


def test_importing_and_naming_sinks_loads_nothing_heavy():
    script = f"""
import sys, evalsinks
evalsinks.Router(["reports", "s3://bucket?endpoint=http://127.0.0.1:1", "otlp+grpc://127.0.0.1:1"])
print([name for name in {HEAVY} if name in sys.modules])"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_every_public_name_is_listed_and_none_other():
    public = {name for name, value in vars(evalsinks).items() if name[0] != "_" and not isinstance(value, type(sys))}
    assert public == set(evalsinks.__all__)
