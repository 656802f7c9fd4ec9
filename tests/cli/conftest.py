import io
import json
import sys
from dataclasses import dataclass

import pytest

from evalsinks_service.cli import app
from evalsinks_service.cli.output import OWN_FAULT


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs the command in this process, in an empty working folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        result = Result(app.run(list(map(str, arguments))), *capsys.readouterr())
        if result.status == OWN_FAULT:
            print(result.err)  # So that a failing test shows the frames.
        return result

    return run
