"""An output's JSON Schema, in the subset that a provider can enforce.

Whatever a provider cannot check moves into a description, and is left to validation. A schema that could be made to
fit only by ruling out answers, as closing a `dict[str, int]` would, is not sent at all.
"""

from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from trouper.providers.protocols.wire import Json

_SHAPE = {"type", "properties", "required", "additionalProperties", "items", "prefixItems", "anyOf", "enum", "$ref"}
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_BOUNDS = frozenset({"minimum", "maximum", "minItems", "maxItems", "format"})


class Subset(NamedTuple):
    checks: frozenset[str] = frozenset()
    closed: bool = True
    """Every value needs a type, and every object a fixed set of properties."""
    all_required: bool = False
    one_required: bool = False
    recursive: bool = False
    most_optional: int | None = None
    most_unions: int | None = None


OPENAI = Subset(
    _BOUNDS | {"exclusiveMinimum", "exclusiveMaximum", "multipleOf", "pattern"}, all_required=True, recursive=True
)
CLAUDE = Subset(frozenset({"format"}), most_optional=24, most_unions=16)
GEMINI = Subset(_BOUNDS, closed=False)
COHERE = Subset(one_required=True)


class _Unfit(Exception):
    pass


def adapt(schema: Json | None, subset: Subset) -> Json | None:
    """None if it cannot be done. The result is shared: do not change it."""
    return None if schema is None else _adapt(to_json(schema), subset)


@lru_cache(maxsize=256)
def _adapt(encoded: bytes, subset: Subset) -> Json | None:
    try:
        return _Adapter(subset).root(from_json(encoded))
    except (_Unfit, CycleError):
        return None


class _Adapter:
    def __init__(self, subset: Subset) -> None:
        self._subset = subset
        self._optional = self._unions = 0

    def root(self, schema: Json) -> Json:
        subset = self._subset
        named = {f"#/$defs/{name}": each for name, each in schema.pop("$defs", {}).items()}
        if schema.get("$ref") in named:
            schema = named[schema.pop("$ref")] | schema
        uses: dict[str, set[str]] = {name: set() for name in ("#", *named)}
        adapted = self._node(schema, uses["#"])
        if named:
            adapted["$defs"] = {ref.split("/", 2)[2]: self._node(each, uses[ref]) for ref, each in named.items()}
        if not subset.recursive:
            TopologicalSorter(uses).prepare()
        limits = ((self._optional, subset.most_optional), (self._unions, subset.most_unions))
        if any(most is not None and count > most for count, most in limits):
            raise _Unfit
        return adapted

    def _node(self, schema: Any, uses: set[str]) -> Json:
        if not isinstance(schema, dict) or "allOf" in schema or {"anyOf", "oneOf"} <= schema.keys():
            raise _Unfit
        schema = {"anyOf" if key == "oneOf" else key: value for key, value in schema.items()}
        if "const" in schema:
            schema["enum"] = [schema.pop("const")]
        node = {key: value for key, value in schema.items() if self._takes(key, value)}
        unchecked = schema.keys() - node.keys() - {"title", "description", "discriminator", "$schema"}
        notes = ", ".join(f"{key}: {to_json(schema[key]).decode()}" for key in sorted(unchecked))
        if description := " ".join(filter(None, (schema.get("description"), notes and f"({notes})"))):
            node["description"] = description
        if self._subset.closed:
            self._close(node, schema)
        if "properties" in node:
            node["properties"] = {name: self._node(each, uses) for name, each in node["properties"].items()}
        for key in node.keys() & {"items", "additionalProperties"}:
            node[key] = node[key] if isinstance(node[key], bool) else self._node(node[key], uses)
        for key in node.keys() & {"anyOf", "prefixItems"}:
            node[key] = [self._node(each, uses) for each in node[key]]
        if "$ref" in node:
            uses.add(node["$ref"])
            if len(node) > 1:  # Nothing may stand beside a reference.
                node["anyOf"] = [{"$ref": node.pop("$ref")}]
        self._unions += "anyOf" in node
        return node

    def _takes(self, key: str, value: Any) -> bool:
        if key == "enum" and not self._subset.closed:  # Gemini's are of strings and numbers.
            return all(type(each) in (str, int, float) for each in value)
        if key in self._subset.checks:
            return value in _FORMATS if key == "format" else key != "pattern" or "(?" not in value
        return key in _SHAPE

    def _close(self, node: Json, schema: Json) -> None:
        if not node.keys() & {"type", "anyOf", "enum", "$ref"} or "prefixItems" in node:
            raise _Unfit
        if node.get("type") == "array" and "items" not in node:
            raise _Unfit
        if node.get("type") != "object":
            return
        if "properties" not in node or node.get("additionalProperties", False) is not False:
            raise _Unfit
        if "patternProperties" in schema or (self._subset.one_required and not node.get("required")):
            raise _Unfit
        node["additionalProperties"] = False
        optional = [each for name, each in node["properties"].items() if name not in node.get("required", ())]
        self._optional += len(optional)
        if self._subset.all_required:
            # A model that must give a value can give the default, or an empty list. Any other it would invent.
            if not all("default" in each or each.get("type") == "array" for each in optional):
                raise _Unfit
            node["required"] = list(node["properties"])
