import asyncio
import errno
import fcntl
import os
import stat
import sys

import pytest

from evalsinks import FileSink, SettingsError, SinkError
from evalsinks.delivery.sink import StoreNote
from evalsinks.destinations.file import FileHint
from evalsinks.destinations.urls import sink_from_url
from evalsinks.testing import MemorySink, StoreContract, example_report, sealed


class TestFileSink(StoreContract):
    @pytest.fixture
    def sink(self, tmp_path):
        return FileSink(tmp_path / "not" / "yet")

    @pytest.fixture
    def broken_sink(self, tmp_path):
        (tmp_path / "file").touch()
        return FileSink(tmp_path / "file" / "reports")


class TestMemorySink(StoreContract):
    test_an_outage_is_a_retryable_error_without_foreign_text = None  # Memory has no outages.

    @pytest.fixture
    def sink(self):
        return MemorySink()


async def test_the_file_is_private_and_carries_the_stamp(tmp_path):
    payload = sealed(example_report())
    await FileSink(tmp_path).write(payload)
    status = (tmp_path / "example.json").stat()
    assert (stat.S_IMODE(status.st_mode), status.st_mtime_ns) == (0o600, payload.stamp)
    assert os.listdir(tmp_path) == ["example.json"]


async def test_the_file_is_synced_then_renamed_then_the_folder_is_synced(tmp_path, monkeypatch):
    steps, fsync, rename = [], os.fsync, os.rename

    def recording_fsync(descriptor):
        steps.append("sync folder" if stat.S_ISDIR(os.fstat(descriptor).st_mode) else "sync file")
        fsync(descriptor)

    def recording_rename(source, target, **folders):
        steps.append(f"rename {'hidden' if source.startswith('.') else 'visible'} to {target}")
        rename(source, target, **folders)

    monkeypatch.setattr(os, "fsync", recording_fsync)
    monkeypatch.setattr(os, "rename", recording_rename)
    await FileSink(tmp_path).write(sealed(example_report()))
    assert steps == ["sync file", "rename hidden to example.json", "sync folder"]


@pytest.mark.parametrize("step", ["write", "fsync", "rename"])
async def test_a_failed_step_leaves_nothing_behind(tmp_path, monkeypatch, step):
    def fail(*args, **kwargs):
        raise OSError(errno.ENOSPC, "full")

    with monkeypatch.context() as patch:
        patch.setattr(os, step, fail)
        with pytest.raises(SinkError) as caught:
            await FileSink(tmp_path).write(sealed(example_report()))
    assert (caught.value.hint, caught.value.retryable, os.listdir(tmp_path)) == (FileHint.FULL, True, [])


async def test_a_link_at_the_name_is_replaced_not_followed(tmp_path):
    outside, folder = tmp_path / "outside", tmp_path / "reports"
    outside.write_bytes(b"mine")
    folder.mkdir()
    (folder / "example.json").symlink_to(outside)
    sink, payload = FileSink(folder), sealed(example_report())
    assert await sink.read("example.json") is None
    await sink.write(payload)
    assert outside.read_bytes() == b"mine"
    assert [path.read_bytes() for path in folder.iterdir()] == [payload.body]


class TestWhereFlockIsNotImplemented(TestFileSink):
    @pytest.fixture(autouse=True)
    def no_flock(self, monkeypatch):
        def flock(*_):
            raise OSError(errno.ENOSYS, "")

        monkeypatch.setattr(fcntl, "flock", flock)

    async def test_a_killed_writers_lock_is_broken(self, tmp_path, monkeypatch):
        monkeypatch.setattr("evalsinks.destinations.folder._STALE_LOCK_SECONDS", 0.05)
        (tmp_path / ".evalsinks-lock.tmp").mkdir()
        await FileSink(tmp_path).write(sealed(example_report()))
        assert os.listdir(tmp_path) == ["example.json"]


async def test_on_macos_the_file_and_its_folder_are_flushed_from_the_drives_cache(tmp_path, monkeypatch):
    flushed = []
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda file, call: flushed.append((stat.S_ISDIR(os.fstat(file).st_mode), call)))
    await FileSink(tmp_path).write(sealed(example_report()))
    assert flushed == [(False, 51), (True, 51)]


async def test_a_linked_subfolder_is_not_followed(tmp_path):
    outside, folder = tmp_path / "outside", tmp_path / "reports"
    outside.mkdir()
    sink, old = FileSink(folder), sealed(example_report(score=0.1))
    await sink.write(old)
    (folder / "superseded").symlink_to(outside)
    with pytest.raises(SinkError) as caught:
        await sink.write(sealed(example_report(score=0.2)))
    assert (caught.value.hint, os.listdir(outside)) == (FileHint.NOT_A_FOLDER, [])
    assert await sink.read(old.key) == old.body


@pytest.mark.parametrize("key", ["../secret", "/secret", "a/../../secret"])
async def test_reading_cannot_leave_the_folder(tmp_path, key):
    (tmp_path / "secret").write_bytes(b"mine")
    (tmp_path / "reports" / "a").mkdir(parents=True)
    assert await FileSink(tmp_path / "reports").read(key) is None


async def test_a_folder_in_the_files_place_is_a_rejection(tmp_path):
    (tmp_path / "example.json").mkdir()
    with pytest.raises(SinkError) as caught:
        await FileSink(tmp_path).write(sealed(example_report()))
    assert (caught.value.hint, caught.value.retryable) == (FileHint.NAME_TAKEN, False)


async def test_check_makes_nothing(tmp_path):
    await FileSink(tmp_path / "a" / "b").check()
    assert os.listdir(tmp_path) == []


async def test_a_file_without_a_stamp_is_replaced_whatever_its_time_and_kept(tmp_path):
    payload, path = sealed(example_report()), tmp_path / "example.json"
    path.write_bytes(b"another program's")
    os.utime(path, ns=(payload.stamp + 10**12 + 7,) * 2)
    assert await FileSink(tmp_path).write(payload) == [StoreNote.DISPLACED]
    assert [each.read_bytes() for each in (path, *tmp_path.glob("superseded/*/*"))] == [
        payload.body,
        b"another program's",
    ]


async def test_writes_under_way_together_share_the_folders_sync(tmp_path, monkeypatch):
    synced, fsync = [], os.fsync

    def recording_fsync(descriptor):
        is_folder = stat.S_ISDIR(os.fstat(descriptor).st_mode)
        synced.append(sorted(os.listdir(descriptor)) if is_folder else "file")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", recording_fsync)
    await asyncio.gather(*map(FileSink(tmp_path).write, [sealed(example_report(id)) for id in "abc"]))
    assert synced == ["file", "file", "file", ["a.json", "b.json", "c.json"]]


async def test_one_that_fails_spoils_none_of_the_writes_beside_it(tmp_path):
    (tmp_path / "3.json").mkdir()
    (tmp_path / "2.json").write_bytes(b"another program's")
    os.utime(tmp_path / "2.json", ns=(7, 7))
    writes = map(FileSink(tmp_path).write, [sealed(example_report(str(id))) for id in range(20)])
    outcomes = await asyncio.gather(*writes, return_exceptions=True)
    assert (outcomes.pop(3).hint, outcomes.pop(2), set(outcomes)) == (
        FileHint.NAME_TAKEN,
        [StoreNote.DISPLACED],
        {None},
    )
    assert set(os.listdir(tmp_path)) == {"superseded", *(f"{id}.json" for id in range(20))}


@pytest.mark.parametrize("prefix", ["../", "/", "link/", "link/sec", "file/", "missing/a", "a/../../"])
async def test_listing_cannot_leave_the_folder(tmp_path, prefix):
    (tmp_path / "secret").write_bytes(b"mine")
    (tmp_path / "reports" / "a").mkdir(parents=True)
    (tmp_path / "reports" / "file").touch()
    (tmp_path / "reports" / "link").symlink_to(tmp_path)
    assert [stored async for stored in FileSink(tmp_path / "reports").list(prefix)] == []


def test_options_on_a_bare_folder_are_refused_and_apply_as_a_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SettingsError, match="file:reports"):
        sink_from_url("reports?compression=gzip")
    assert sink_from_url("file:reports?compression=gzip").url == f"{(tmp_path / 'reports').as_uri()}?compression=gzip"
