"""The stored form of mail, journal entries and notes.

byte 0   0xC1, which begins neither UTF-8 text nor msgpack
byte 1   the format version
byte 2   0: the rest is the value, as msgpack; 1: the rest points to a blob that holds it
"""

import zlib
from typing import Any, TypeVar, cast

import msgpack
from pydantic import ValidationError

from trouper.bus.blobs import Blob, Blobs
from trouper.errors import Unreadable, explain
from trouper.values import adapter

T = TypeVar("T")
MARK, VERSION = b"\xc1", 1
_INLINE, _IN_BLOB = (MARK + bytes([VERSION, place]) for place in (0, 1))
_BIG_INTEGER = 1


class Envelopes:
    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs

    async def seal(self, value: object, subject: str) -> bytes:
        packed = _pack(value)
        if len(packed) <= self._blobs.threshold:
            return _INLINE + packed
        return _IN_BLOB + _pack(await self._blobs.put(packed, subject))

    async def open(self, kind: type[T], data: bytes) -> T:
        if data.startswith(_INLINE):
            return _unpack(kind, data[3:])
        if blob := blob_of(data):
            return _unpack(kind, await self._blobs.get(blob))
        if data.startswith(MARK) and len(data) > 2 and data[1] > VERSION:
            raise Unreadable(f"It is in format {data[1]}, and this Trouper reads {VERSION}. Upgrade Trouper.")
        raise Unreadable("It is not in Trouper's format. Only Trouper may publish to its internal subjects.")

    def size(self, data: bytes) -> int:
        """Roughly, for one in a blob."""
        return len(blob.pieces) * self._blobs.threshold if (blob := blob_of(data)) else len(data)


def blob_of(data: bytes) -> Blob | None:
    return _unpack(Blob, data[3:]) if data.startswith(_IN_BLOB) else None


def compress(value: object) -> bytes:
    return zlib.compress(_pack(value), level=1)


def decompress(kind: type[T], data: bytes) -> T:
    return _unpack(kind, zlib.decompress(data))


def _pack(value: object) -> bytes:
    return cast(bytes, msgpack.packb(value, default=_pack_big_integer))


def _pack_big_integer(value: object) -> Any:
    """JSON's integers have no limit, and msgpack's have 64 bits."""
    if not isinstance(value, int):
        raise TypeError(f"cannot store a {type(value).__name__}")
    return msgpack.ExtType(_BIG_INTEGER, hex(value).encode())


def _unpack(kind: type[T], packed: bytes) -> T:
    try:
        value = msgpack.unpackb(packed, ext_hook=lambda _, digits: int(digits, 16))
        return cast(T, adapter(kind).validate_python(value))
    except (ValidationError, ValueError) as error:
        raise Unreadable(f"It is not a valid {kind.__name__.lower()}: {explain(error)}") from None
