"""A template's positional arguments have no names, so the words before each stand in: `"password is %s"`."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from evalsinks.redaction.events import policy
from evalsinks.redaction.scrubbing.names import is_secret_name, is_secret_word, words_of

_PLACEHOLDER = re.compile(r"%[-#0 +*.\d]*[a-zA-Z%]")


def judged(template: object, arguments: Sequence[object]) -> list[Any]:
    """The arguments, with a mark in place of each that the template announces as a credential or as content."""
    rulings = rulings_in(template) if type(template) is str and len(template) <= policy.MAX_MESSAGE else ()
    return [*map(by_ruling, rulings, arguments), *arguments[len(rulings) :]]


def by_ruling(ruling: str | None, value: Any) -> Any:
    """A ruling is a mark, a doubtful name or nothing."""
    if ruling in policy.MARKS:
        return ruling
    return policy.CREDENTIAL if ruling and type(value) is str and policy.is_credential(ruling, value) else value


@lru_cache(4096)
def rulings_in(template: str) -> tuple[str | None, ...]:
    rulings: list[str | None] = []
    is_secret, end = False, 0  # It lasts, as in "password for %s is %s".
    for placeholder in _PLACEHOLDER.finditer(template):
        before, end, conversion = template[end : placeholder.start()], placeholder.end(), placeholder[0][-1]
        words = words_of(before)
        is_secret = is_secret or any(map(is_secret_word, ["", *words], words))
        while words and words[-1] in ("is", "was", "are", "were", "of"):
            words.pop()
        if conversion == "%":
            continue
        rulings += [None] * placeholder[0].count("*")  # A width is an argument too.
        is_in_url = before.endswith(":") and template[end : end + 1] == "@"  # As in "%s://%s:%s@%s".
        is_a_count = conversion in "di" and not is_secret_name("_".join(words[-2:]))
        if conversion in "fge":
            rulings.append(None)
        elif is_in_url or (is_secret and not is_a_count):
            rulings.append(policy.CREDENTIAL)
        elif policy.is_content_name(words[-2:]):
            rulings.append(policy.CONTENT)
        else:
            rulings.append(words[-1] if words and policy.is_doubtful(words[-1]) else None)
    return tuple(rulings)
