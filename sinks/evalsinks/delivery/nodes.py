"""Keeping machines apart in a state folder that they share, where a lock may hold on one of them only.

nodes/<name>/outbox/   that machine's outbox, runs and events
nodes/<name>/alive     touched while a router there is open

Every call here blocks.
"""

import os
import re
import secrets
import shutil
import socket
import time
from contextlib import suppress
from pathlib import Path

from evalsinks.delivery.groups import all_groups
from evalsinks.state import SettingsError, make_private_folder, sync_folder

NODE_VARIABLE = "EVALSINKS_NODE"
UNNAMED = "unnamed"
"""Stands for an outbox at the top of a shared folder, which a process that took the disk for local has left."""

_QUIET_SECONDS = 60
_MOUNTS = Path("/proc/self/mounts")
_SHARED = re.compile(r"nfs4?|lustre|gpfs|beegfs|ceph|cifs|smb3|panfs|wekafs|afs|gfs2|ocfs2|pvfs2|fuse\.(?!.*overlay).*")


def node_folder(state_dir: Path) -> Path:
    """Where this machine keeps what only one machine may open. On a local disk, that is the state folder itself."""
    name = os.environ.get(NODE_VARIABLE, "").strip() or (socket.gethostname() if _is_shared(state_dir) else "")
    return state_dir / "nodes" / re.sub(r"[^\w.-]|^\.", "_", name, flags=re.ASCII)[:200] if name else state_dir


def _is_shared(folder: Path) -> bool:
    try:
        lines = _MOUNTS.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return False
    real, kind, depth = Path(os.path.realpath(folder)), "", 0
    for _, point, type, *_ in map(str.split, lines):
        mounted_at = Path(re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), point))
        if len(mounted_at.parts) >= depth and real.is_relative_to(mounted_at):
            kind, depth = type, len(mounted_at.parts)
    return _SHARED.fullmatch(kind) is not None


def note_alive(node: Path) -> None:
    if node.parent.name == "nodes":
        with suppress(OSError):
            make_private_folder(node)
            (node / "alive").touch(mode=0o600)


def others_with_work(state_dir: Path) -> dict[str, bool]:
    """The other machines that have something to send, each with whether it has shown no life for a minute."""
    own = node_folder(state_dir)
    folders = {UNNAMED: state_dir, **{folder.name: folder for folder in sorted(state_dir.glob("nodes/*/"))}}
    return {
        name: _is_quiet(folder)
        for name, folder in folders.items()
        if folder != own and any(group and group.has_work() for _, group in all_groups(folder))
    }


def _is_quiet(node: Path) -> bool:
    with suppress(FileNotFoundError):
        return time.time() - (node / "alive").stat().st_mtime > _QUIET_SECONDS
    return True


def take_over(state_dir: Path, name: str) -> None:
    """Move a dead machine's files into this one's outbox. Of machines that try at once, one gets them."""
    own, found = node_folder(state_dir), others_with_work(state_dir)
    if name in found and not found[name]:
        raise SettingsError("a router was open on that node within the last minute; drain there, or wait")
    make_private_folder(own)
    if name in found:
        with suppress(FileNotFoundError):
            theirs = state_dir if name == UNNAMED else state_dir / "nodes" / name
            (theirs / "outbox").rename(own / f"taken-{secrets.token_hex(4)}")
    if not (taken := list(own.glob("taken-*/"))):  # Also any that an interrupted command left.
        raise SettingsError("no other node of that name has anything to send; see `evalsinks outbox ls`")
    for folder in taken:
        _move_into(own / "outbox", folder)


def _move_into(outbox: Path, taken: Path) -> None:
    """Linked first and removed last, and a database after its WAL, so that no router or crash sees half of one."""
    for path in sorted(
        (path for path in taken.rglob("*") if path.is_file()), key=lambda path: path.suffix in (".db", ".lock")
    ):
        target = outbox / path.relative_to(taken)
        if path.parent.name == "runs":  # This machine may have its own run with the same id.
            stem, _, ending = path.name.partition(".")
            if any(not os.path.samefile(ours, path.with_name(ours.name)) for ours in target.parent.glob(f"{stem}.db")):
                target = target.with_name(f"{stem}-{taken.name}.{ending}")
        make_private_folder(target.parent)
        with suppress(FileExistsError):
            os.link(path, target)
        sync_folder(target.parent)
    shutil.rmtree(taken)
