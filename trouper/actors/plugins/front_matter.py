"""`SKILL.md`: YAML between two lines of dashes, and then Markdown."""

import json
import re
import textwrap
from pathlib import Path
from typing import Any

from trouper.actors.plugins.text_files import read_text
from trouper.errors import UsageError

_FENCE = re.compile(r"^ ?-{3,}$", re.MULTILINE)
_UNQUOTED_DESCRIPTION = re.compile(r"""^description *:(?:\n* )*([^\s"'|>].*(?:\n+ .*)*)""", re.MULTILINE)


def read_front_matter(file: Path) -> tuple[dict[str, Any], str]:
    """The fields, whose scalars are all text, and the body."""
    import yaml

    text = "\n".join(each.rstrip() for each in read_text(file).split("\n"))
    parts = _FENCE.split(text.lstrip(), maxsplit=2)
    if len(parts) < 3 or parts[0]:
        raise UsageError(f"{file} must begin with its name and description, between two lines that hold `---`.")
    front = _UNQUOTED_DESCRIPTION.sub(_quoted, textwrap.dedent(parts[1].replace("\xa0", " ").expandtabs(2)))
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
    return f"description: {json.dumps(prose, ensure_ascii=False)}" + "\n" * description[0].count("\n")
