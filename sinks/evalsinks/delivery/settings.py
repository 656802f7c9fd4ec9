"""The limits of delivery, and when to try again."""

import random

import msgspec

from evalsinks.state import SettingsError

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 15.0
_LONGEST_RETRY_AFTER = 600.0
_BYTES_PER_TIME_LIMIT = 8 << 20

_jitter = random.SystemRandom()  # The shared generator is the eval's: its seeded sequence must not depend on a sink.


class DeliverySettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    attempt_timeout: float = 30.0
    drain_timeout: float = 10.0
    concurrency: int = 32
    max_outbox_bytes: int = 8 << 30
    memory_wait: float = 10.0

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            value, may_be_zero = getattr(self, name), name not in ("attempt_timeout", "concurrency")
            if not isinstance(value, int | float) or not (value > 0 or (value == 0 and may_be_zero)):
                raise SettingsError(f"{name} must be a number {'from' if may_be_zero else 'above'} zero")

    def time_limit(self, size: int) -> float:
        """A large payload gets longer, or on a slow link it could never arrive."""
        return self.attempt_timeout * (1 + size // _BYTES_PER_TIME_LIMIT)


def back_off(failures: int) -> float:
    """Seconds to wait after this many failures in a row."""
    return min(_FIRST_PAUSE * 2.0 ** min(failures - 1, 16), _LONGEST_PAUSE) * _jitter.uniform(0.5, 1)


def requested_pause(retry_after: object) -> float:
    """A destination's `Retry-After`, within reason."""
    return min(retry_after, _LONGEST_RETRY_AFTER) if isinstance(retry_after, int | float) and retry_after > 0 else 0.0
