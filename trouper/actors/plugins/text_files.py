"""Files that people write, for a model to read or a shell to run."""

from pathlib import Path

from trouper.errors import UsageError

MOST_BYTES = 2**20


def read_text(file: Path, most_bytes: int = MOST_BYTES) -> str:
    try:
        if (size := file.stat().st_size) > most_bytes:
            raise UsageError(f"{file} is {size:,} bytes, over the limit of {most_bytes:,}. Shorten it, or split it.")
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(f"{file} is not UTF-8 text. Save it as UTF-8.")
    return text


def check_line_endings(script: Path) -> None:
    """A shell, and the system at a `#!`, take a carriage return for part of the command."""
    with script.open("rb") as file:
        first = file.readline(4096)
    if first.endswith(b"\r\n") and (script.suffix == ".sh" or first.startswith(b"#!")):
        raise UsageError(f"{script} has Windows line endings (CRLF), so it cannot run. Save it with LF.")
