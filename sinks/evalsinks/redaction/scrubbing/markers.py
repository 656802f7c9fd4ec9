"""The markers that stand in for matches: `[kind.fingerprint.pseudonym]`."""

import hashlib
import re
from collections.abc import Iterable

# Sixteen consonants stand for the hex digits. They spell no word or number, survive a file system that ignores case,
# and leave no room for a card number or a key to pose as a pseudonym.
_LETTERS = "bcdfghjkmnpqrstv"
_SPELL = bytes.maketrans(b"0123456789abcdef", _LETTERS.encode())

KIND = re.compile(r"[a-z][a-z0-9_]{0,31}")
MARKER = rf"\[([a-z][a-z0-9_]{{0,31}})\.([{_LETTERS}]{{4}})\.[{_LETTERS}]{{16}}\]"
_MARKER = re.compile(MARKER)


class Markers:
    """Makes the markers of one key."""

    def __init__(self, key: bytes) -> None:
        derived = hashlib.blake2s(key, person=b"markers").digest()
        self._hash = hashlib.blake2s(key=derived, digest_size=8)
        self._print = (
            hashlib.blake2s(key=derived, digest_size=2, person=b"print").hexdigest().encode().translate(_SPELL)
        )
        self.fingerprint = self._print.decode()

    def make(self, kind: str, value: bytes) -> bytes:
        pseudonym = self._hash.copy()
        pseudonym.update(value)
        return b"[%b.%b.%b]" % (kind.encode(), self._print, pseudonym.hexdigest().encode().translate(_SPELL))


def fingerprints(texts: Iterable[str]) -> set[str]:
    """The key fingerprints of all markers in the texts."""
    return {fingerprint for _, fingerprint in _MARKER.findall("\n".join(texts))}
