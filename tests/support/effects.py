"""What tools really did, kept in files so that it outlives the process that did it."""

from pathlib import Path


def effects(name="effects"):
    return Path(name).read_text().splitlines() if Path(name).exists() else []


def release():
    """Let the `hold` tool of the test apps return."""
    Path("release").touch()
