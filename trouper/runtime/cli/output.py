"""Printing. Whatever users and models wrote stays text: it can move no cursor and set no colour."""

import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trouper.bus.events import Event

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_UNSHOWN = {"hold", "plan", "terms", "output_schema", "transient", "fall_to", "cut_at", "least", "most"}
_UNSHOWN |= {"fingerprint", "echo", "accepted", "id", "decision_id", "caller", "until", "deadline", "finish", "since"}
_TIMES = {"at", "due", "not_before", "retry_at"}


def as_text(text: str) -> str:
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text.replace("\r\n", "\n"))


def to_json(value: object) -> str:
    import pydantic_core

    return pydantic_core.to_json(value, inf_nan_mode="null", bytes_mode="base64", ensure_ascii=True).decode()


def say(text: str) -> None:
    print(as_text(text), flush=True)


def say_json(value: object) -> None:
    print(to_json(value), flush=True)


def note(text: str) -> None:
    print(as_text(text), file=sys.stderr, flush=True)


def hint(text: str) -> None:
    """For a person at a terminal, and not for a log."""
    if sys.stderr.isatty():
        note(text)


def whole(value: object) -> str:
    import pydantic_core

    return value if isinstance(value, str) else pydantic_core.to_json(value).decode()


def brief(value: object, width: int = 60) -> str:
    text = " ".join(whole(value)[: 4 * width].split()) if value is not None else ""
    return text if len(text) <= width else text[: width - 1] + "…"


def clock(time: float) -> str:
    moment = datetime.fromtimestamp(time)
    return moment.strftime("%H:%M:%S" if moment.date() == datetime.now().date() else "%Y-%m-%d %H:%M:%S")


def cost(usd: float | None) -> str:
    from trouper.values import dollars

    return "unknown" if usd is None else dollars(usd)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, if_empty: str) -> None:
    """Columns that never wrap or cut, so that an id can be copied."""
    from rich.cells import cell_len, set_cell_size

    cells = [[as_text(str(cell)) for cell in row] for row in (headings, *rows)]
    if len(cells) == 1:
        note(if_empty)
        return
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(set_cell_size, row, widths)).rstrip())


def fields(values: Mapping[str, object]) -> None:
    for label, value in values.items():
        if value not in (None, ""):
            say(f"{label:<9} {whole(value)}")


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[str], None]]:
    """On standard error, if that is a terminal. The function given counts one more, with a remark."""
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[remark]}", style="red", markup=False),
    )
    console = Console(stderr=True, soft_wrap=True, markup=False, emoji=False, highlight=False)
    with progress.Progress(
        *columns, console=console, disable=not sys.stderr.isatty(), redirect_stdout=sys.stdout.isatty()
    ) as bar:
        task = bar.add_task(label, total=total, remark="")
        yield lambda remark: bar.update(task, advance=1, remark=remark)


def event_line(event: "Event", *, with_run: bool = True) -> str:
    shown = {key: value for key, value in event.data.items() if key not in _UNSHOWN and (value or key == "result")}
    if shown.get("priority") == "normal":
        del shown["priority"]
    shown |= {key: clock(shown[key]) for key in shown.keys() & _TIMES}
    if usage := shown.pop("usage", None):
        shown["tokens"] = usage["input_tokens"] + usage["output_tokens"]
        shown |= {"cost": cost(usage["cost"])} if usage.get("cost") else {}
    if calls := shown.pop("tool_calls", None):
        shown["calls"] = ",".join(each["name"] for each in calls)
    details = " ".join(f"{key}={brief(value, 300 if key == 'error' else 80)}" for key, value in shown.items())
    who = f"{event.run_id or event.name}  " if with_run else ""
    return f"{clock(event.time)}  {event.type:<19}  {who}{details}".rstrip()


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return as_text(super().format(record))


def show_logs() -> None:
    handler, log = logging.StreamHandler(), logging.getLogger("trouper")
    handler.setFormatter(_Formatter("trouper: %(message)s"))
    log.handlers, log.propagate = [handler], False
