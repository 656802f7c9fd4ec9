"""Which names of variables and fields announce a secret."""

import re

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET = {"password", "passwd", "secret", "token", "apikey", "authorization", "credentials", "cookie"}


def is_secret_name(name: str) -> bool:
    """Whether a variable or field with this name is likely to hold a credential."""
    words = [word.lower() for word in _WORDS.findall(name)]
    return not _SECRET.isdisjoint(words) or (len(words) > 1 and words[-1] == "key")
