"""What to say when a feature's extra is not installed."""

import json
import shlex
from importlib.util import find_spec


def missing(extra: str, *modules: str) -> str | None:
    """None if all the modules can be imported. Otherwise one line, with the command that installs them."""
    if all(map(find_spec, modules)):
        return None
    return f"this needs the {extra} extra; run: {shlex.join(['pip', 'install', *_requirement(extra)])}"


def _requirement(extra: str) -> list[str]:
    """From wherever this copy came, which its installer has recorded (PEP 610)."""
    from importlib.metadata import distribution

    source = json.loads(distribution("evalsinks").read_text("direct_url.json") or "{}")
    url = source.get("url")
    if vcs := source.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if source.get("dir_info", {}).get("editable"):
        return ["-e", f"{url}[{extra}]"]
    return [f"evalsinks[{extra}] @ {url}" if url else f"evalsinks[{extra}]"]
