"""Looking a number up in `phonenumbers`, which is slow to load and so is loaded, a region at a time, when needed."""

from contextlib import AbstractContextManager, nullcontext

guard: AbstractContextManager[object] = nullcontext()
"""Held during a look-up. Delivery puts its fork gate here: a child would wait for ever on an import that it copied."""


def is_dialable(number: str, region: str | None = None, *, assigned: bool = True) -> bool:
    with guard:
        import phonenumbers

        try:
            parsed = phonenumbers.parse(number, region)
        except phonenumbers.NumberParseException:
            return False
        if assigned:
            return phonenumbers.is_valid_number(parsed)
        return phonenumbers.is_possible_number_with_reason(parsed) == phonenumbers.ValidationResult.IS_POSSIBLE
