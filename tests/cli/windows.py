"""Runs a module or a program with what Windows lacks taken away: `python windows.py -m MODULE ...`, or `-c CODE`.

It cannot show how Windows itself treats paths, sharing and the console.
"""

import asyncio  # noqa: F401  # The standard library picks its own ways by the system's name, so it is loaded first.
import os
import runpy
import shutil  # noqa: F401
import signal
import sys
import tempfile  # noqa: F401

MISSING_FROM_OS = """fork register_at_fork statvfs fstatvfs O_DIRECTORY O_NOFOLLOW O_NONBLOCK O_CLOEXEC pread pwrite
    fdatasync fchmod getuid geteuid killpg setsid uname sched_getaffinity"""
O_BINARY = 1 << 30


def by_path_only(function):
    def call(*args, **options):
        if any(name.endswith("dir_fd") and value is not None for name, value in options.items()):
            raise NotImplementedError("dir_fd unavailable on this platform")
        return function(*args, **options)

    return call


def open_file(path, flags, mode=0o777, *, real=os.open):
    if os.path.isdir(path):
        raise PermissionError(13, "Permission denied")
    if "evalsinks" in sys._getframe(1).f_globals["__name__"] and not flags & O_BINARY:
        raise AssertionError("Windows would translate this file's line ends")
    return real(path, flags & ~O_BINARY, mode)


def scandir(path=".", *, real=os.scandir):
    return real(os.fspath(path))  # Not a descriptor.


if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(["fcntl", "resource", "uvloop", "pwd", "grp", "termios"]))
    for name in MISSING_FROM_OS.split():
        vars(os).pop(name, None)
    for name in ("SIGPIPE", "SIGHUP", "SIGKILL", "SIGALRM", "pthread_sigmask"):
        delattr(signal, name)
    for name in ("stat", "mkdir", "rename", "replace", "unlink", "link"):
        setattr(os, name, by_path_only(getattr(os, name)))
    os.open, os.scandir, os.O_BINARY = open_file, scandir, O_BINARY
    how, what, *sys.argv[1:] = sys.argv[1:]
    runpy.run_module(what, run_name="__main__") if how == "-m" else exec(what, {})
