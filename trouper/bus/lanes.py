"""A mailbox's lanes. Each is one subject, read in order, with a cursor in the journal under the lane's name."""

CONTROL, WORK, TASK, TIMER = "control", "work", "task", "timer"
_LONE = f"{TASK}#"


def spelled(key: str) -> str:
    """The lane of tasks whose subject encodes its session otherwise than Trouper would."""
    return f"{TASK} {key}"


def lone(seq: int) -> str:
    """The lane of one task whose subject is shared by many actors, or cannot be read by."""
    return f"{_LONE}{seq}"


def is_lone(lane: str) -> bool:
    return lane.startswith(_LONE)


def family(lane: str) -> str:
    return TASK if lane.startswith(TASK) else lane
