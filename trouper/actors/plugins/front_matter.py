"""`SKILL.md`: YAML between two lines of dashes, and then Markdown."""

import json
import re
import textwrap
from pathlib import Path
from typing import Any

from trouper.actors.plugins.text_files import read_text
from trouper.errors import UsageError

_FENCE = re.compile(r"^[^\S\n]?-{3,}[^\S\n]*$", re.MULTILINE)
_UNQUOTED_DESCRIPTION = re.compile(r"""^description *:[ \t]*([^\s"'|>].*(?:\n+[ \t].*)*)""", re.MULTILINE)


def read_front_matter(file: Path) -> tuple[dict[str, Any], str]:
    """The fields, whose scalars are all text, and the body."""
    import yaml

    text = read_text(file)
    parts = _FENCE.split(text.lstrip(), maxsplit=2)
    if len(parts) < 3 or parts[0]:
        raise UsageError(f"{file} must begin with its name and description, between two lines that hold `---`.")
    lines = (each.replace("\xa0", " ").expandtabs(2).rstrip() for each in parts[1].split("\n"))
    front = _UNQUOTED_DESCRIPTION.sub(_quoted, textwrap.dedent("\n".join(lines)))
    try:
        fields = yaml.load(front, yaml.BaseLoader) or {}
    except (yaml.YAMLError, RecursionError) as error:
        mark, skipped = getattr(error, "problem_mark", None), text.count("\n", 0, text.index("---"))
        where = f"{file}, line {skipped + mark.line + 1}" if mark else file
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise UsageError(f"{where}: this is not valid YAML ({problem}). Write each field as `key: value`.") from None
    if not isinstance(fields, dict):
        raise UsageError(f"{file}: write each field between the `---` lines as `key: value`.")
    return fields, parts[2].strip()


def _quoted(description: re.Match[str]) -> str:
    """It is prose, in which YAML would refuse a colon and drop what follows a `#`. Line numbers stay as they were."""
    prose = " ".join(description[1].split())
    return f"description: {json.dumps(prose, ensure_ascii=False)}" + "\n" * description[1].count("\n")
