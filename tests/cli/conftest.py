import io
import json
import sys
from dataclasses import dataclass

import pytest

from evalsinks_service.cli import main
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
        monkeypatch.setattr(sys, "argv", ["evalsinks", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as stopped:
            main()
        result = Result(stopped.value.code, *capsys.readouterr())
        if result.status == OWN_FAULT:
            print(result.err)  # So that a failing test shows the frames.
        return result

    return run
