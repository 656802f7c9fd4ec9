import os

import pytest

from evalsinks.redaction.scrubbing import Scrubber, is_secret_name, known


@pytest.fixture(autouse=True)
def no_known_secrets(monkeypatch):
    """Start without the secrets of earlier tests, or of the developer's shell."""
    for name in filter(is_secret_name, os.environ):
        monkeypatch.delenv(name)
    monkeypatch.setattr(known, "_remembered", {})
    monkeypatch.setattr(known, "_revision", object())


@pytest.fixture(scope="session")
def scrubber():
    return Scrubber(b"a key for tests")
