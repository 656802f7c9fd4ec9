"""Which names and which strings may leave in an event's fields, and the marks that stand for the rest."""

import re

from evalsinks.redaction.scrubbing.credential_checks import is_assigned_password, is_bare_key
from evalsinks.redaction.scrubbing.markers import MARKER
from evalsinks.redaction.scrubbing.names import is_secret_name, word_set, words_of
from evalsinks.redaction.scrubbing.rule import Candidate

TEXT = "[withheld: text]"
CONTENT = "[withheld: content]"
CREDENTIAL = "[withheld: credential]"
OBJECT = "[withheld: object]"
EXCEPTION = "[withheld: exception]"
TOO_LARGE = "[withheld: too large]"
FAILED = "[withheld: redaction failed]"
MARKS = frozenset({TEXT, CONTENT, CREDENTIAL, OBJECT, EXCEPTION, TOO_LARGE, FAILED})

MAX_IDENTIFIER = 128
MAX_MESSAGE = 2048

# A name's last word says what it holds: `system_prompt` is content, and `prompt_tokens` and `response_id` are not.
_CONTENT = word_set("""
    prompt prompts completion completions message messages msg content contents text texts input inputs output outputs
    response responses reply answer answers question questions query queries body payload transcript conversation
    history reasoning thinking thought explanation rationale instruction instructions document documents excerpt
    snippet expected actual choices arguments kwargs result results retval stdout stderr sql statement comment
    exception exc traceback stack stacktrace locals
    username surname address phone telephone mobile ssn passport birthday birthdate dob pin otp cvv cvc
""")
_CONTENT_PAIRS = {
    *[(first, "value") for first in ("return", "exc", "exception")],
    *[(first, "name") for first in ("first", "last", "full", "given", "family", "user")],
    *[(first, "number") for first in ("phone", "card", "account", "security", "passport")],
    ("stack", "trace"),
    ("of", "birth"),
}
_COUNTS = word_set("n num count has is")

# ASCII only, since some scripts write prose without spaces. No % or =, which would let an encoded sentence through.
_LETTER = r"[A-Za-z0-9_.:/@+#-]"
is_plain_identifier = re.compile(rf"{_LETTER}{{0,{MAX_IDENTIFIER}}}").fullmatch
_MASKED_IDENTIFIER = re.compile(rf"(?:{_LETTER}|{MARKER}){{0,{MAX_IDENTIFIER}}}")
_SPACED_TIME = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d[\d:.,+Z-]{0,20}", re.ASCII)
_NAME = re.compile(rf"(?:{_LETTER}|{MARKER}){{0,{MAX_IDENTIFIER}}}(?: (?:{_LETTER}|{MARKER}){{1,24}}){{0,2}}")


def passes_by_shape(text: str) -> bool:
    """Markers count as one character, so what has passed once passes again after scrubbing."""
    if " " in text:
        return text in MARKS or bool(_SPACED_TIME.fullmatch(text))
    return bool(is_plain_identifier(text) or _MASKED_IDENTIFIER.fullmatch(text))


def can_be_a_name(text: str) -> bool:
    """A mapping can be keyed by anything, such as a cache by its prompts."""
    return _NAME.fullmatch(text) is not None


def mark_for_name(name: str) -> str | None:
    """The mark for a value under this name, whatever its shape, or None if its shape decides."""
    if is_secret_name(re.sub(MARKER, "", name)):
        return CREDENTIAL
    return CONTENT if is_content_name(words_of(name)) else None


def is_doubtful(name: str) -> bool:
    """Whether the name is a credential's only sometimes: `pass` is also a verdict, and `pwd` a folder."""
    words = words_of(name)
    return words in (["key"], ["pwd"], ["pw"]) or words[-1:] == ["pass"]


def is_credential(doubtful_name: str, value: str) -> bool:
    """As the scrubber would judge `name=value`, which it never sees together in an event."""
    if not is_plain_identifier(value):
        return False  # Its shape withholds it.
    found = Candidate(f"{doubtful_name}=", value, "")
    return len(value) >= 16 and is_bare_key(found) if doubtful_name.lower() == "key" else is_assigned_password(found)


def is_content_name(words: list[str]) -> bool:
    if not words or words[0] in _COUNTS:
        return False
    return words[-1] in _CONTENT or tuple(words[-2:]) in _CONTENT_PAIRS
