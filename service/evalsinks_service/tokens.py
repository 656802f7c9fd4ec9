"""Named bearer tokens and their roles. Authentication cannot be turned off."""

import hashlib
import hmac
import os
import secrets
from collections.abc import Sequence
from pathlib import Path

import msgspec

from evalsinks.destinations.http import TOKEN_VARIABLE
from evalsinks.redaction.scrubbing import remember_secret
from evalsinks.state import SettingsError, absolute, write_once
from evalsinks_service.logs import log
from evalsinks_service.settings import Role, TokenSettings

_MIN_LENGTH = 16


class Identity(msgspec.Struct, frozen=True):
    """Whose token it is."""

    name: str
    roles: tuple[Role, ...]

    def has(self, role: Role) -> bool:
        return role in self.roles or "admin" in self.roles


_ADMIN = Identity("admin", ("admin",))


class TokenStore:
    """The tokens from the settings and `EVALSINKS_TOKEN`. With neither, one is generated in the state folder."""

    def __init__(self, listed: Sequence[TokenSettings], state_dir: Path) -> None:
        self._known = [
            (_digest_of(entry, f"service.tokens[{index}]"), Identity(entry.name, tuple(entry.roles)))
            for index, entry in enumerate(listed)
        ]
        if len(dict(self._known)) < len(self._known):
            raise SettingsError("two entries of service.tokens have the same token; give each its own")
        if value := os.environ.get(TOKEN_VARIABLE, "").strip():
            digest = _checked_digest(value, TOKEN_VARIABLE)
            if digest not in dict(self._known):  # Otherwise the roles that the settings give it stand.
                self._known.append((digest, _ADMIN))
        if not self._known:
            path = state_dir / "service.token"
            value = write_once(path, f"{secrets.token_hex(32)}\n".encode()).decode(errors="replace").strip()
            self._known.append((_checked_digest(value, "service.token in the state folder"), _ADMIN))
            log.info("no token is set, so the admin token is the one in this file", file=str(path))

    def identify(self, token: str) -> Identity | None:
        """The token's identity, found in constant time."""
        digest, found = hashlib.sha256(token.encode(errors="replace")).digest(), None
        for known, identity in self._known:
            if hmac.compare_digest(known, digest):
                found = identity
        return found


def _digest_of(entry: TokenSettings, key: str) -> bytes:
    if sum(way is not None for way in (entry.token, entry.file, entry.env, entry.sha256)) != 1:
        raise SettingsError(f"{key} must have exactly one of token, file, env and sha256")
    if entry.sha256:
        return bytes.fromhex(entry.sha256)
    if entry.env is not None:
        return _checked_digest(os.environ.get(entry.env, "").strip(), f"the variable that {key}.env names")
    if entry.file is None:
        return _checked_digest(entry.token or "", f"{key}.token")
    try:
        value = absolute(entry.file).read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise SettingsError(f"{key}.file cannot be read: {error.strerror}") from None
    return _checked_digest(value, f"{key}.file")


def _checked_digest(token: str, where: str) -> bytes:
    if len(token) < _MIN_LENGTH or not (token.isascii() and token.isprintable()):
        rule = f"must hold a token of at least {_MIN_LENGTH} printable ASCII characters"
        raise SettingsError(f"{where} {rule}; make one with: openssl rand -hex 32")
    remember_secret(token)
    return hashlib.sha256(token.encode()).digest()
