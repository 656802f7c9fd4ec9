import ast
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

import evalsinks

HEAVY = ("botocore", "aiobotocore", "aiohttp", "google.protobuf", "grpc", "duckdb", "pandas", "numpy", "opentelemetry")


def printed_by(script):
    return subprocess.check_output([sys.executable, "-c", script], text=True).strip()


def test_importing_the_package_loads_none_of_its_parts():
    assert printed_by("import sys, evalsinks; print([m for m in sys.modules if m.startswith('evalsinks.')])") == "[]"


def test_importing_every_name_and_naming_sinks_loads_nothing_heavy():
    script = f"""
import sys
from evalsinks import *
Router(["reports", "s3://bucket?endpoint=http://127.0.0.1:1", "otlp+grpc://127.0.0.1:1"])
print([name for name in {HEAVY} if name in sys.modules])"""
    assert printed_by(script) == "[]"


def test_every_public_name_is_listed_and_none_other():
    public = {name for name in dir(evalsinks) if name[0] != "_" and not isinstance(getattr(evalsinks, name), type(sys))}
    assert public == set(evalsinks.__all__)
    with pytest.raises(AttributeError, match="no attribute 'Rooter'"):
        _ = evalsinks.Rooter


def test_type_checkers_see_the_names_that_programs_get():
    stub = ast.parse(Path(evalsinks.__file__).with_suffix(".pyi").read_text())
    declared = {
        alias.asname: getattr(importlib.import_module(line.module), alias.name)
        for line in stub.body
        for alias in line.names
    }
    assert declared == {name: getattr(evalsinks, name) for name in evalsinks.__all__}
