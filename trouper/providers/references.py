"""`${VARIABLE}`, `${vault:PATH#FIELD}` and `${aws:NAME#FIELD}` in `trouper.toml`."""

import re
from collections.abc import Mapping

from trouper.errors import UsageError

VARIABLE = re.compile(r"\$\{\s*([A-Za-z_]\w*)\s*\}")
STORED = re.compile(r"\$\{(vault|aws):([^#{}\s]+)(?:#([^{}]+))?\}")
_WITHOUT_BRACES = re.compile(r"(Bearer )?(\$[A-Z_][A-Z0-9_]*|%[A-Z_][A-Z0-9_]*%)")


def well_formed(text: str) -> str:
    """Or else a mistyped reference would be sent as a key."""
    if "${" in VARIABLE.sub("", text) or _WITHOUT_BRACES.fullmatch(text):
        raise ValueError(
            "Write a reference as ${VARIABLE}. All of an api_key may also be ${vault:PATH#FIELD} or ${aws:NAME#FIELD}"
        )
    return text


def expand(text: str, variables: Mapping[str, str], place: str) -> str:
    if missing := [name for name in VARIABLE.findall(text) if not variables.get(name, "").strip()]:
        raise UsageError(f"{place} refers to {missing[0]}, which is not set. Set it in the environment or in .env.")
    return VARIABLE.sub(lambda found: variables[found[1]].strip(), text)
