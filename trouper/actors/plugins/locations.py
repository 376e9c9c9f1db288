"""Patterns for paths and URLs.

Tools and servers differ in how they read one spelling. So a pattern `holds` a location if it matches every reading,
which is what an allow needs, and `touches` it if it matches any, which is enough for a deny.
Both raise `ValueError` for what cannot be read at all.
"""

import os
import re
import socket
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from ipaddress import IPv6Address
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import unquote, urlsplit

from trouper.errors import UsageError

_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443, "ftp": 21}
_LONGEST_PATH = 4096  # No system opens a longer one.


class PathPattern:
    def __init__(self, pattern: str) -> None:
        parts = Path(pattern).expanduser().parts
        fixed = next((n for n, part in enumerate(parts) if "*" in part or "?" in part), len(parts))
        self._base, self._globs = Path(*parts[:fixed]), parts[fixed:]
        self._name = pattern if "/" not in pattern.rstrip("/") and pattern[0] != "~" and pattern.strip("./") else None
        self._is_anywhere = pattern.startswith("**/")
        if "\\" in pattern and os.sep == "/":
            raise UsageError(f"{pattern!r} would match no path here. Put / between its folders.")
        if "://" in pattern or ".." in self._globs:
            raise UsageError(f"{pattern!r} is not a pattern for paths. Give a URL as `url`, and no `..` after a `*`.")

    def holds(self, spellings: Iterable[Path], root: Path) -> bool:
        bases, globs = _real(root / self._base), self._globs or ("**",)
        return all(
            any(path.is_relative_to(base) and _fits(path.relative_to(base).parts, globs) for base in bases)
            for spelling in spellings
            for path in _real(spelling)
        )

    def touches(self, spellings: Iterable[Path], root: Path) -> bool:
        """Case is ignored, as some file systems do."""
        starts = [(Path(root.anchor) if self._is_anywhere else root / self._base, self._globs)]
        if self._name:
            starts.append((root, ("**", self._name.rstrip("/"))))
        paths = [_folded(path.parts) for each in spellings for path in (_tidy(each), *_real(each))]
        return any(
            path[: len(base)] == base and _fits(path[len(base) :], (*_folded(globs), "**"))
            for start, globs in starts
            for base in (_folded(each.parts) for each in (_tidy(start), *_real(start)))
            for path in paths
        )


def _tidy(path: Path) -> Path:
    return Path(re.sub("^//", "/", os.path.normpath(path)))


def _real(path: Path) -> set[Path]:
    """With `..` taken after links and before them, and the last link itself, which is what a delete acts on."""
    usable = [each for each in {path, _tidy(path)} if len(str(each)) <= _LONGEST_PATH]
    links = (_tidy(Path(os.path.realpath(each.parent), each.name)) for each in usable)
    return {*(Path(os.path.realpath(each)) for each in usable), *links} or {_tidy(path)}


def _folded(parts: Iterable[str]) -> tuple[str, ...]:
    return tuple(unicodedata.normalize("NFC", each).casefold() for each in parts)


def _fits(parts: Sequence[str], globs: Sequence[str]) -> bool:
    reached = {0}
    for glob in globs:
        if glob == "**":
            reached = set(range(min(reached), len(parts) + 1)) if reached else reached
        else:
            reached = {n + 1 for n in reached if n < len(parts) and fnmatchcase(parts[n], glob.replace("[", "[[]"))}
    return len(parts) in reached


class Url(NamedTuple):
    scheme: str
    host: str
    port: int | None
    path: str

    @classmethod
    def read(cls, text: str) -> Self:
        text = re.sub(r"[\t\r\n]", "", text).strip()
        text = re.sub(rf"(?i)^({'|'.join(_PORTS)}):/*", r"\1://", text)
        parts = urlsplit(text if re.match(r"([A-Za-z][\w+.-]*:)?//", text) else f"//{text}")
        if "\\" in parts.netloc or not parts.hostname:  # Browsers take a backslash for a slash, and libraries do not.
            raise ValueError("it has no clear host")
        return cls(parts.scheme, _host(parts.hostname), parts.port, parts.path)

    @property
    def readings(self) -> list[list[str]]:
        decoded = unquote(self.path)
        lenient = re.sub(r";[^/]*", "", unquote(decoded).replace("\\", "/"))
        sent = _without_dots(self.path.split("/"))
        spellings = ([*map(unquote, sent)], decoded.split("/"), lenient.split("/"), filter(None, decoded.split("/")))
        return [[part for part in _without_dots(each) if part] for each in spellings]


def _host(name: str) -> str:
    name = unquote(name)
    if ":" in name:
        address = IPv6Address(name.partition("%")[0])
        return str(address.ipv4_mapped or address)
    name = name.encode("idna").decode().lower().rstrip(".")
    if not re.fullmatch(r"[\w*.-]+", name):
        raise ValueError("its host is not a name")
    with suppress(OSError):
        return socket.inet_ntoa(socket.inet_aton(name))  # An address may be written as one number, or in hex.
    return name


def _without_dots(parts: Iterable[str]) -> list[str]:
    kept: list[str] = []
    for part in parts:
        if part == "..":
            del kept[-1:]
        elif part != ".":
            kept.append(part)
    return kept


class UrlPattern:
    def __init__(self, pattern: str) -> None:
        text, self._is_any_port = re.subn(r":\*(?=/|$)", "", pattern.removeprefix("*://"), count=1)
        try:
            self._url = Url.read(text)
            if re.search(r"[?#]", text):
                raise ValueError("queries and fragments are not compared")
        except ValueError as error:
            raise UsageError(f"{pattern!r} is not a pattern such as https://*.example.com/docs: {error}.") from None
        globs = self._url.readings[0]
        self._globs = globs if "*" in self._url.path else [*globs, "**"]

    def holds(self, url: Url) -> bool:
        own, usual = self._url, _PORTS.get(url.scheme)
        return (
            url.scheme in ((own.scheme,) if own.scheme else ("http", "https", ""))
            and fnmatchcase(url.host, own.host)
            and bool(self._is_any_port or (url.port or usual) == (own.port or usual))
            and all(_fits(each, self._globs) for each in url.readings)
        )

    def touches(self, url: Url) -> bool:
        own, globs = self._url, (*_folded(self._globs), "**")
        ports = [url.port or _PORTS.get(url.scheme)] if url.port or url.scheme else [80, 443]
        return (
            (own.scheme in ("", url.scheme, f"{url.scheme}s") or not url.scheme)
            and fnmatchcase(url.host, own.host)
            and own.port in (None, *ports)
            and any(_fits(_folded(each), globs) for each in url.readings)
        )
