"""The state folder, which holds the redaction key, the outbox and live runs."""

import contextlib
import os
import re
import sys
from pathlib import Path

STATE_VARIABLE = "EVALSINKS_STATE_DIR"
IS_POSIX = hasattr(os, "fork")
_NOT_IN_A_PATH = re.compile(r"[\x00\ud800-\udc7f\udd00-\udfff]")  # The rest stand for bytes that are not UTF-8.

StrPath = str | os.PathLike[str]


class SettingsError(ValueError):
    """A setting or a sink's URL is wrong. The message says what to change, and quotes no value."""


def require_posix(what: str) -> None:
    """Delivery needs `flock` and synced folders."""
    if not IS_POSIX:
        raise SettingsError(f"{what} is not supported on Windows, where results can only be read and compared; use WSL")


def state_folder(given: StrPath | None = None) -> Path:
    if chosen := given or os.environ.get(STATE_VARIABLE):
        return absolute(chosen)
    import platformdirs

    return platformdirs.user_state_path("evalsinks")


def absolute(path: StrPath) -> Path:
    """Fixed now, so that a later change of working folder moves nothing."""
    if _NOT_IN_A_PATH.search(os.fspath(path)):
        raise SettingsError("a path must not hold a null character or half of a surrogate pair")
    return Path(os.path.abspath(os.path.expanduser(path)))


def make_private_folder(folder: Path) -> None:
    """Make the folder and any missing parents, for this user alone and durably."""
    if not folder.is_dir():
        make_private_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
        sync_folder(folder.parent)


def sync_file(descriptor: int) -> None:
    """On macOS `fsync` stops at the drive's cache. Some file systems there have nothing better."""
    if sys.platform == "darwin":
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync_folder(folder: Path) -> None:
    if not IS_POSIX:  # Windows cannot open a folder.
        return
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        sync_file(descriptor)
    finally:
        os.close(descriptor)


def write_once(path: Path, content: bytes) -> bytes:
    """Create a private file unless it exists, and return what it holds. Of racing processes, one wins."""
    if not path.exists():
        import tempfile

        make_private_folder(path.parent)
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".") as temporary:
            temporary.write(content)
            temporary.flush()
            sync_file(temporary.fileno())
            with contextlib.suppress(FileExistsError):
                os.link(temporary.name, path)
        sync_folder(path.parent)
    return path.read_bytes()
