"""A backup's file: a tar of each stream's snapshot, as the broker sent it, and last a manifest."""

import asyncio
import hashlib
import os
import tarfile
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import IO, Any

from pydantic import BaseModel
from pydantic_core import from_json

from trouper.errors import UsageError

FORMAT = "trouper-backup/1"
_MANIFEST = "manifest.json"
_LARGEST_MANIFEST = 2**22


class Snapshot(BaseModel, frozen=True):
    name: str
    sha256: str
    config: dict[str, Any]
    state: dict[str, Any]


class Manifest(BaseModel, frozen=True):
    format: str
    namespace: str
    time: datetime
    server_version: tuple[int, int, int]
    streams: list[Snapshot]


class Writer:
    """`tarfile` must know a member's size beforehand. Here its header is filled in afterwards."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.clear()

    def clear(self) -> None:
        self._file.seek(0)
        self._file.truncate()
        self._begin()

    def write(self, data: bytes) -> None:
        self._file.write(data)
        self._hash.update(data)

    def end_snapshot(self, name: str, config: dict[str, Any], state: dict[str, Any]) -> Snapshot:
        """What was written since the last one is this stream's."""
        snapshot = Snapshot(name=name, sha256=self._hash.hexdigest(), config=config, state=state)
        self._end(_member(name))
        return snapshot

    def finish(self, manifest: Manifest) -> None:
        self.write(manifest.model_dump_json(indent=2).encode())
        self._end(_MANIFEST)
        self._file.write(bytes(tarfile.BLOCKSIZE))  # With the header that stays blank, this ends a tar.

    def _begin(self) -> None:
        self._header_at, self._hash = self._file.tell(), hashlib.sha256()
        self._file.write(bytes(tarfile.BLOCKSIZE))

    def _end(self, name: str) -> None:
        header = tarfile.TarInfo(name)
        header.size = self._file.tell() - self._header_at - tarfile.BLOCKSIZE
        header.mode, header.mtime = 0o600, int(time.time())
        self._file.write(bytes(-header.size % tarfile.BLOCKSIZE))
        self._file.seek(self._header_at)
        self._file.write(header.tobuf(tarfile.GNU_FORMAT))  # One block, for any size.
        self._file.seek(0, os.SEEK_END)
        self._begin()


@asynccontextmanager
async def writing(path: Path) -> AsyncIterator[Writer]:
    """The file appears whole or not at all, and only its owner can read it."""
    try:
        target = _replaceable(path)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".trouper-backup-") as scratch:
            draft = Path(scratch) / target.name
            with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:  # noqa: ASYNC230
                yield Writer(file)
                file.flush()
                await asyncio.to_thread(os.fsync, file)
            draft.replace(target)
        _sync_folder(target.parent)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None


def _replaceable(path: Path) -> Path:
    if path.exists() and not (path.is_file() and path.stat().st_size == 0):
        try:
            with Reader.open(path):
                pass
        except UsageError:
            raise UsageError(f"{path} exists, and is not a backup. Remove it, or choose another name.") from None
    return path.resolve()


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class Reader:
    def __init__(self, path: Path, tar: tarfile.TarFile) -> None:
        self._path, self._tar = path, tar
        try:
            fields = from_json(self._extract(_MANIFEST).read(_LARGEST_MANIFEST))
            if (found := str(fields["format"])) != FORMAT and found.startswith("trouper-backup/"):
                raise UsageError(f"{path} has the format {found!r:.40}. Restore it with the Trouper that made it.")
            self.manifest = Manifest.model_validate(fields)
        except UsageError:
            raise
        except (tarfile.TarError, LookupError, TypeError, ValueError):
            raise _unusable(path) from None
        if found != FORMAT:
            raise _unusable(path)

    @classmethod
    @contextmanager
    def open(cls, path: Path) -> Iterator["Reader"]:
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a regular file. Name one that `trouper backup` wrote.")
        try:
            with tarfile.open(path, "r:") as tar:
                yield cls(path, tar)
        except tarfile.TarError:
            raise _unusable(path) from None
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}.") from None

    def verify(self) -> None:
        for snapshot in self.manifest.streams:
            found = hashlib.sha256()
            with suppress(KeyError):
                for chunk in self.chunks(snapshot, 2**20):
                    found.update(chunk)
            if found.hexdigest() != snapshot.sha256:
                raise UsageError(f"{self._path} is damaged: {snapshot.name} fails its checksum. Use another copy.")

    def chunks(self, snapshot: Snapshot, size: int) -> Iterator[bytes]:
        with self._extract(_member(snapshot.name)) as member:
            while chunk := member.read(size):
                yield chunk

    def _extract(self, name: str) -> IO[bytes]:
        if not (member := self._tar.extractfile(name)):
            raise KeyError(name)
        return member


def _member(stream: str) -> str:
    return f"{stream}.tar.s2"


def _unusable(path: Path) -> UsageError:
    return UsageError(f"{path} is cut short, or is not a Trouper backup. Use the file as `trouper backup` wrote it.")
