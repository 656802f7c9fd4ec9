"""Registering a report's code from local files, the only way to add code. The HTTP packages must not import this."""

import io
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from importlib.util import decode_source
from itertools import zip_longest
from pathlib import Path

from msgspec.structs import replace

from evalsinks.analytics import load_data
from evalsinks.integrations.tables import as_text
from evalsinks.redaction.payload import digest_of
from evalsinks_service.registry import code, reports
from evalsinks_service.registry.database import Registry
from evalsinks_service.registry.model import Actor, Content, File, NotFoundError, RegistryError, Version

MAX_FILE_BYTES = 32 << 20
_IF_MADE_UP = "if it is all made up, say so with --made-up"
_SAME_NAME = "two of the report's files (example data, resources, attachments) have the same name; rename one"


def register(
    db: Registry,
    actor: Actor,
    path: Path,
    *,
    name: str | None = None,
    example: Path | None = None,
    made_up: bool = False,
    resources: Sequence[Path] = (),
    attachments: Sequence[Path] = (),
    edit: reports.Edit,
) -> Version:
    """Make draft 1, or add a snapshot to the draft. What is not given again stays as it was."""
    name = db.name(name or path.stem)
    try:
        before: Version | None = reports.latest(db, name)
    except NotFoundError:
        before = None
    old = before.content if before else None
    sources = {file.name: db.read(file).decode() for file in (old.resources if old else ())}
    given = {_module_name(db, each): _source(db, each) for each in resources}
    for kept in sources.keys() - given.keys() - set(edit.remove):
        if (beside := path.with_name(kept)).is_file() and _source(db, beside) != sources[kept]:
            raise RegistryError(f"{beside} differs from the registered resource; name the one you mean with --resource")
    sources = sources | given
    staying = {module: source for module, source in sources.items() if module not in edit.remove}
    definition = code.load(name, _source(db, path), staying)
    content = code.content_of(definition)
    content = _carried_over(content, old) if old else content
    for entry in (content.declared, *content.data_schema, *content.parameter_schema):
        db.exact(entry, "the definition's metadata or a schema")  # Code can compute what its text does not show.
    db.parameters({each["key"]: each["defaultValue"] for each in content.parameter_schema})
    own = path.parent / definition.example_data if definition.example_data else None
    if example:
        content = replace(content, example_chosen=not (own and own.resolve() == example.resolve()))
    elif not content.example_chosen:
        example = own
    if example and old and old.example and old.example.digest == digest_of(_read(example)):
        made_up |= old.made_up
    rows = _example(db, example, made_up=made_up) if example else None
    attached = {db.text(each.name): _attachment(db, each) for each in attachments}
    if len(given) < len(set(resources)) or len(attached) < len(set(attachments)):
        raise RegistryError(_SAME_NAME)
    with db.change():
        if example and rows is not None:
            content = replace(content, example=db.keep(db.text(example.name), rows), made_up=made_up)
        content = replace(
            content,
            resources=_kept(db, [], {name: source.encode() for name, source in sources.items()}),
            attachments=_kept(db, content.attachments, attached),
        )
        content = reports.edited(db, content, edit)
        if len({file.name for file in content.files}) < len(content.files):
            raise RegistryError(_SAME_NAME)
        return reports.save(db, actor, name, content, edit.reason, "registered", before.snapshot if before else 0)


def _carried_over(new: Content, old: Content) -> Content:
    """Merge new source into old content. An edited metadata field is kept until the source changes that field."""
    metadata = {key: old.metadata[key] if old.declared[key] == text else text for key, text in new.declared.items()}
    schemas = {"data_schema": new.data_schema, "parameter_schema": new.parameter_schema}
    return replace(old, source=new.source, metadata=metadata, declared=new.declared, **schemas)


def _kept(db: Registry, old: Sequence[File], new: Mapping[str, bytes]) -> list[File]:
    files = {file.name: file for file in old} | {name: db.keep(name, content) for name, content in new.items()}
    return [files[name] for name in sorted(files)]


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise RegistryError(f"{path} cannot be read: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise RegistryError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB")
    return content


def _module_name(db: Registry, path: Path) -> str:
    if path.suffix != ".py" or not path.stem.isidentifier():
        raise RegistryError(f"{path}: a resource is a Python module, such as scoring.py")
    return db.exact(path.name, "a resource's name")


def _text(content: bytes) -> str | None:
    try:
        with as_text(io.BytesIO(content)) as stream:
            text = stream.read()
    except UnicodeError:
        return None
    return None if "\0" in text or text.startswith("%PDF") else text


def _first_match(db: Registry, text: str) -> str | None:
    """The line and the kind of the first thing that redaction would mask."""
    if not (changed := db.redactor.scrubber.changes([text]).get(text)):
        return None
    lines = zip_longest(*(re.split(r"\r\n?|\n", each) for each in (text, changed.text)))
    line = next(number for number, (old, new) in enumerate(lines, 1) if old != new)
    return f"line {line} has what looks like a credential or personal data ({changed.kinds[0]})"


def _source(db: Registry, path: Path) -> str:
    try:
        source: str | None = decode_source(_read(path))
    except (SyntaxError, UnicodeError):
        source = None
    if source is None:
        raise RegistryError(f"{path} cannot be read as Python source in UTF-8")
    if match := _first_match(db, source):
        raise RegistryError(f"{path}: {match}; take it out, or if it is harmless list it in redaction.allow")
    return source


def _attachment(db: Registry, path: Path) -> bytes:
    if (text := _text(_read(path))) is None:
        raise RegistryError(f"{path} is not Unicode text, so it cannot be redacted; attach it as text, or link to it")
    return db.redactor.scrub(text).encode()


def _example(db: Registry, path: Path, *, made_up: bool) -> bytes:
    content = _read(path)
    data = load_data(path, redactor=db.redactor)
    if made_up:
        return content
    text = _text(content)
    if text is not None and (match := _first_match(db, text)):
        raise RegistryError(f"{path}: {match}; take it out, or {_IF_MADE_UP}")
    # Quoting, escapes and compression can hide a match from a search of the file.
    cells = {cell for row in data.source.select("COLUMNS(*)::VARCHAR").fetchall() for cell in row if cell}
    if changed := db.redactor.scrubber.changes(cells | set(data.source.columns)):
        kind = next(iter(changed.values())).kinds[0]
        raise RegistryError(f"{path}: a cell has what redaction would mask ({kind}); take it out, or {_IF_MADE_UP}")
    if text is not None:
        return content
    if data.runs:
        raise RegistryError(f"{path} is not text or Parquet, so it cannot be checked; {_IF_MADE_UP}")
    with tempfile.TemporaryDirectory() as folder:  # A fresh file has the rows, and none of the writer's metadata.
        data.source.write_parquet(copy := os.path.join(folder, "example.parquet"))
        return Path(copy).read_bytes()
