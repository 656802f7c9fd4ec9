"""botocore logs session tokens, signatures and servers' replies. The records of our own calls are dropped."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_LIBRARIES = ("aiobotocore", "aiohttp", "botocore", "urllib3")
_ours = ContextVar("evalsinks_s3_call", default=False)


@contextmanager
def our_call() -> Iterator[None]:
    token = _ours.set(True)
    try:
        yield
    finally:
        _ours.reset(token)


def filter_loggers() -> None:
    """Call after importing the libraries. A filter sees only its own logger's records, so each one needs it."""
    for name, logger in logging.root.manager.loggerDict.copy().items():
        if name.partition(".")[0] in _LIBRARIES and isinstance(logger, logging.Logger):
            logger.addFilter(_is_the_applications)


def _is_the_applications(record: logging.LogRecord) -> bool:
    return not _ours.get()
