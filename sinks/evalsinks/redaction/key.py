"""The secret behind pseudonyms. This is the only part of redaction that touches a file."""

import os
import secrets
from pathlib import Path

from evalsinks.runtime import logs
from evalsinks.state import SettingsError, write_once

KEY_VARIABLE = "EVALSINKS_REDACTION_KEY"
_MIN_LENGTH = 16


def given_key(key: str | bytes | None) -> bytes | None:
    """The key from the argument or the environment, if either has one."""
    chosen = key or os.environ.get(KEY_VARIABLE, "").strip()
    if chosen and len(chosen) < _MIN_LENGTH:
        raise SettingsError(
            f"the redaction key ({KEY_VARIABLE}) must have at least {_MIN_LENGTH} characters, or masked values "
            "could be guessed; make one with: openssl rand -hex 32"
        )
    return os.fsencode(chosen) or None


def stored_key(state_folder: Path) -> bytes:
    fresh = secrets.token_hex(32).encode()
    try:
        stored = write_once(state_folder / "redaction.key", fresh + b"\n").strip()
    except OSError:
        stored = b""
    if len(stored) >= _MIN_LENGTH:
        return stored
    logs.warn(f"the state folder has no usable redaction.key, so pseudonyms will differ next time; set {KEY_VARIABLE}")
    return fresh
