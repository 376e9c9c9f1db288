"""A mailbox's lanes. Each is one subject, read in order, with a cursor in the journal under the lane's name."""

from typing import Literal, TypeAlias, get_args

Priority: TypeAlias = Literal["high", "normal", "low"]
PRIORITIES: tuple[Priority, ...] = get_args(Priority)
CONTROL, WORK, TASK, TIMER = "control", "work", "task", "timer"
_LONE = f"{TASK}#"


def ranked(family: str, priority: Priority) -> str:
    """Work and tasks each have a lane for every priority."""
    return family if priority == "normal" else f"{family}-{priority}"


WORK_LANES, TASK_LANES = (tuple(ranked(each, priority) for priority in PRIORITIES) for each in (WORK, TASK))


def spelled(lane: str, key: str) -> str:
    """The lane of tasks whose subject encodes its session otherwise than Trouper would."""
    return f"{lane} {key}"


def is_spelled(lane: str) -> bool:
    return " " in lane


def lone(seq: int) -> str:
    """The lane of one task whose subject is shared by many actors, or cannot be read by."""
    return f"{_LONE}{seq}"


def is_lone(lane: str) -> bool:
    return lane.startswith(_LONE)


def family(lane: str) -> str:
    return TASK if lane.startswith(TASK) else lane.partition("-")[0]


def priority_of(lane: str) -> Priority:
    return next((each for each in PRIORITIES if lane.startswith(f"-{each}", len(family(lane)))), "normal")


def urgency(lane: str) -> tuple[int, bool]:
    """Sorts control first, then by priority, and begun work ahead of new tasks."""
    return -1 if lane == CONTROL else PRIORITIES.index(priority_of(lane)), family(lane) == TASK
