"""Members of a zip archive, compressed with deflate or Zstandard, within limits."""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterable
from functools import cached_property
from typing import Any, BinaryIO

from evalsinks.report.errors import ReportError, TooLargeError

MAX_MEMBER_BYTES = 512 << 20
MAX_TOTAL_BYTES = 16 << 30
_ZSTANDARD = 93
_LOCAL_HEADER = struct.Struct("<26xHH")
_DAMAGED = "the archive is damaged or cut short"


class Archive:
    """Of members with the same name, the last counts."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self._room = stream, MAX_TOTAL_BYTES
        try:
            self._zip = zipfile.ZipFile(stream)
        except (zipfile.BadZipFile, NotImplementedError, ValueError):
            pass
        else:
            self.members = {member.filename: member for member in self._zip.infolist()}
            return
        raise ReportError(_DAMAGED)

    def reserve(self, names: Iterable[str]) -> None:
        """Count members against the limits before any is read. `read` holds each to the size that it declares."""
        sizes = [self.members[name].file_size for name in names]
        self._room -= sum(sizes)
        if self._room < 0 or max(sizes, default=0) > MAX_MEMBER_BYTES:
            limits = f"{MAX_MEMBER_BYTES >> 20} MiB for one member or {MAX_TOTAL_BYTES >> 30} GiB in all"
            raise TooLargeError(f"the archive expands past the limit of {limits}")

    def read(self, name: str) -> bytes:
        member = self.members[name]
        if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, _ZSTANDARD):
            raise ReportError("the archive is encrypted, or compressed with neither deflate nor Zstandard")
        data = self._read_zstandard(member) if member.compress_type == _ZSTANDARD else self._read_plain(member)
        if data is None:
            raise ReportError(_DAMAGED)
        return data

    def _read_plain(self, member: zipfile.ZipInfo) -> bytes | None:
        try:
            with self._zip.open(member) as opened:
                return opened.read(member.file_size)
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError):
            return None

    def _read_zstandard(self, member: zipfile.ZipInfo) -> bytes | None:
        # zipfile has no Zstandard before Python 3.14, and Inspect writes large members as several frames.
        import zstandard

        try:
            self._stream.seek(member.header_offset)
            self._stream.seek(sum(_LOCAL_HEADER.unpack(self._stream.read(_LOCAL_HEADER.size))), io.SEEK_CUR)
            packed = self._stream.read(min(member.compress_size, MAX_MEMBER_BYTES))
            data: bytes = self._decompressor.stream_reader(packed, read_across_frames=True).read(member.file_size)
        except (zstandard.ZstdError, struct.error, ValueError):
            return None
        return data if zlib.crc32(data) == member.CRC else None

    @cached_property
    def _decompressor(self) -> Any:
        import zstandard

        return zstandard.ZstdDecompressor()
