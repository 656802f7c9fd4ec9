"""The scrubber."""

import base64
import hashlib
import hmac
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

import re2

from evalsinks.redaction.scrubbing.known import known_values
from evalsinks.redaction.scrubbing.markers import MARKER

Detector = Callable[[str], Iterable[tuple[int, int, str]]]

_CREDENTIALS = {
    "api_key": r"(?:sk-|gh[pousr]_|hf_|AIza|xox[bpe]-)[\w-]{20,}",
    "aws_key": r"A[KS]IA[A-Z2-7]{16}",
    "password": r"://[^\s:/@]*:([^\s/@]+)@",
}
_PERSONAL = {"email": r"[\w.+-]+@[\w-]+\.(?:com|org|net)\b"}


class Scrubbed(NamedTuple):
    text: str
    kinds: tuple[str, ...]


class RedactionError(Exception):
    """The engine or a user's rule failed, so the text must not be sent."""


class Scrubber:
    def __init__(
        self,
        key: bytes,
        *,
        patterns: Mapping[str, str] = {},
        literals: Iterable[str] = (),
        detectors: Iterable[Detector] = (),
        allow: Iterable[str] = (),
    ) -> None:
        self._key, self._literals, self._detectors, self._allow = key, [*literals], [*detectors], {*allow}
        self._rules = {kind: re2.compile(p) for kind, p in {**_CREDENTIALS, **_PERSONAL, **patterns}.items()}
        self.fingerprint = self._hash("")[-8:-4]

    def scrub(self, text: str) -> str:
        return self._scrub(text, self._rules).text

    def scrub_credentials(self, text: str) -> str:
        return self._scrub(text, _CREDENTIALS).text

    def changes(self, texts: Collection[str]) -> dict[str, Scrubbed]:
        return {text: result for text in texts if (result := self._scrub(text, self._rules)).kinds}

    def marker(self, kind: str, value: str) -> str:
        return f"[{kind}.{self.fingerprint}.{self._hash(value)[:13]}]"

    def _hash(self, value: str) -> str:
        digest = hmac.digest(self._key, value.encode(errors="surrogatepass"), hashlib.sha256)
        return base64.b32encode(digest).decode().lower()

    def _scrub(self, text: str, kinds: Iterable[str]) -> Scrubbed:
        plain = text.encode(errors="replace").decode()
        spans = [(*m.span(m.lastindex or 0), kind) for kind in kinds for m in self._rules[kind].finditer(plain)]
        for value in filter(text.__contains__, self._literals + known_values()):
            spans += [(*m.span(), "secret") for m in re2.finditer(re2.escape(value), plain)]
        spans += [span for detector in self._detectors for span in detector(text)]
        parts, found, done = [], [], 0
        for start, end, kind in sorted(spans):
            value = text[start:end]
            if start >= done and value not in self._allow and not MARKER.fullmatch(value):
                parts += [text[done:start], self.marker(kind, value)]
                found.append(kind)
                done = end
        return Scrubbed("".join(parts) + text[done:], tuple(found))
