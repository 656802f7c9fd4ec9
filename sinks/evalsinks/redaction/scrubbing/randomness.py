"""Tell generated text from text that a person or a program composed of words."""

import re

_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|[0-9]+")
_RUN = re.compile(r"[A-Za-z0-9]+")


def churn(value: str) -> float:
    """How often a run of letters and digits changes class, per character.

    About 0.45 for random hex or base64, and under 0.2 for names such as `Llama-3-70B-Instruct` or `getUserName`.
    """
    runs = _RUN.findall(value)
    return (len(_PIECE.findall(value)) - len(runs)) / (sum(map(len, runs)) or 1)


def has_digit(value: str) -> bool:
    return any(map(value.__contains__, "0123456789"))


def has_few_vowels(value: str) -> bool:
    """About 38% of the letters in words are vowels, and 16% of the characters in base64."""
    return sum(map(value.lower().count, "aeiou")) < 0.27 * len(value)


def looks_random(value: str) -> bool:
    return churn(value) >= (0.2 if has_digit(value) else 0.3)


def is_gibberish(value: str) -> bool:
    """Whether the value is a long run of letters and digits, of any case, that cannot be words."""
    return len(value) >= 16 and value.isalnum() and has_few_vowels(value)
