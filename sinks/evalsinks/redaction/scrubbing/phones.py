"""Looking a number up in `phonenumbers`, which is slow to load and so is loaded, a region at a time, when needed."""

from functools import lru_cache

from evalsinks.runtime.forks import fork_gate


@lru_cache(maxsize=4)  # A rule asks once to trim a number, and again to confirm it.
def is_dialable(number: str, region: str | None = None, *, assigned: bool = True) -> bool:
    with fork_gate:  # A child would wait for ever on an import that it copied.
        import phonenumbers

        try:
            parsed = phonenumbers.parse(number, region)
        except phonenumbers.NumberParseException:
            return False
        if assigned:
            return phonenumbers.is_valid_number(parsed)
        return phonenumbers.is_possible_number_with_reason(parsed) == phonenumbers.ValidationResult.IS_POSSIBLE
