"""The paths and URLs among a call's arguments."""

import re
from collections.abc import Collection, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

Kind: TypeAlias = Literal["path", "url", "either"]
Schema: TypeAlias = dict[str, Any]

_FOLDERS = {"dir", "dirname", "directory", "directories", "folder", "cwd", "workdir", "root"}
_NAMES: dict[str, Kind] = {
    **dict.fromkeys(("path", "pathname", "file", "filename", "filepath", *_FOLDERS), "path"),
    **dict.fromkeys(("url", "uri", "href", "link", "endpoint", "website", "webhook"), "url"),
    **dict.fromkeys(("src", "source", "dst", "dest", "destination", "target"), "either"),
}
_FORMATS: dict[str, Kind] = {
    **dict.fromkeys(("path", "file-path", "directory-path"), "path"),
    **dict.fromkeys(("uri", "url", "iri", "uri-reference", "iri-reference"), "url"),
}
_FLAT, _COMPOSED = ("string", "number", "integer", "boolean", "null", "array"), {"anyOf", "oneOf", "allOf", "$ref"}
_WORDS = re.compile(r"[A-Z]{2,}s?(?![a-z])|[A-Z]?[a-z]+")


class Place(NamedTuple):
    text: str
    kind: Kind
    folders: tuple[str, ...] = ()
    """Those that are named beside it, which the tool may join it to."""


def places_in(
    arguments: dict[str, Any], schema: Schema, named: Collection[str] = (), kind: Kind = "either"
) -> set[Place]:
    """If arguments are `named`, then only what is in those, at any depth, and it is of that `kind`."""

    def walk(value: Any, given: list[Any], found: Kind | None, folders: tuple[str, ...]) -> Iterator[Place]:
        shapes = list(_alternatives(given, schema, set()))
        if not named:
            found = next((_FORMATS[form] for each in shapes if (form := str(each.get("format"))) in _FORMATS), found)
        if isinstance(value, str) and found and (value or found == "path"):
            yield Place(value, found, tuple(each for each in folders if each != value))
        elif isinstance(value, list):
            items = [item for each in shapes for item in (each.get("items"), *each.get("prefixItems", ()))]
            for each in value:
                yield from walk(each, items, found, folders)
        elif isinstance(value, dict):
            fields = [field for each in shapes for field in each.get("properties", {}).items()]
            whole = {name: f["default"] for name, f in fields if isinstance(f, dict) and "default" in f} | value
            folders = (*folders, *(v for name, v in whole.items() if isinstance(v, str) and _noun(name) in _FOLDERS))[
                -8:
            ]
            for name, each in whole.items():
                own = [field for key, field in fields if key == name]
                inner = (kind if name in named else found) if named else _NAMES.get(_noun(name))
                if found and not (fields or _noun(name) in _NAMES):  # As in files={"a.txt": "Hello"}.
                    yield from walk(name, [], found, folders)
                yield from walk(each, own or [shape.get("additionalProperties") for shape in shapes], inner, folders)

    return set(walk(arguments, [schema], None, ()))


def sample_of(schema: Schema) -> dict[str, Any] | None:
    """A value for each of a tool's arguments, or None if objects among them may hold more."""
    fields = schema.get("properties", {})
    shapes = list(_alternatives([*fields.values()], schema, set()))
    shapes += _alternatives([each.get("items") for each in shapes], schema, set())
    is_flat = all(each.get("type") in _FLAT or ("type" not in each and _COMPOSED & each.keys()) for each in shapes)
    sample = {name: ["text"] for name in fields}
    return sample if is_flat and not schema.get("additionalProperties") else None


def _noun(name: str) -> str:
    """What a name is a name of: "file" for `inputFiles`, `file_name` and `file2`."""
    words = [each.lower() for each in _WORDS.findall(name) if each.lower() not in ("name", "names", "list")]
    last = words[-1] if words and "/" not in name and "." not in name else ""
    return last if last in _NAMES else last.removesuffix("s")


def _alternatives(shapes: list[Any], root: Schema, seen: set[int]) -> Iterator[Schema]:
    for shape in shapes:
        if isinstance(shape, dict) and id(shape) not in seen:
            seen.add(id(shape))
            yield shape
            inner = [each for key in ("anyOf", "oneOf", "allOf") for each in shape.get(key, ())]
            yield from _alternatives([*inner, _referred(shape.get("$ref"), root)], root, seen)


def _referred(reference: object, root: Any) -> Any:
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    for key in reference.split("/")[1:]:
        root = root.get(key) if isinstance(root, dict) else None
    return root
