"""Pruning by the workers, when `retention` is set."""

import asyncio
import logging
import time
from contextlib import suppress

from trouper.bus.bus import Bus
from trouper.bus.mail import Note
from trouper.errors import StoreFull, explain
from trouper.runtime.pruning.pruner import prune

log = logging.getLogger("trouper")
_LONGEST_REST = 3600


async def keep_pruning(bus: Bus, retention: float, problems: dict[str, str]) -> None:
    """Every worker tries, and a note lets one of them through in each period."""
    period = min(max(retention / 4, 1), _LONGEST_REST)
    while True:
        try:
            if await _is_our_turn(bus, period):
                await prune(bus, retention)
            problems.pop("retention", None)
        except Exception as error:  # noqa: BLE001 - `trouper ps` shows it, and the next period tries again.
            log.error("%s", problems.setdefault("retention", f"Pruning failed. {explain(error)}"))
        await asyncio.sleep(period / 2)


async def _is_our_turn(bus: Bus, period: float) -> bool:
    last = await bus.notes.get(float, "pruned")
    if last and abs(time.time() - last.value) < period:
        return False
    with suppress(StoreFull):
        return await bus.notes.replace(Note("pruned", time.time()), last.seq if last else 0)
    return True
