"""A run that executes in the calling process, on the same journal and by the same loop as on a worker."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from trouper.actors.agent import approvals, spending
from trouper.actors.agent.session import Session
from trouper.actors.agent.spec import AgentSpec
from trouper.actors.agent.turn import Phase, Turn
from trouper.actors.budgets.account import ACCOUNTS, address_of
from trouper.actors.kernel.host import Host
from trouper.actors.kernel.visit import Visit
from trouper.actors.runs.result import Result, RunFailed, RunWaiting
from trouper.actors.tools.person import question_in
from trouper.bus.address import Address, given_id
from trouper.bus.events import Event
from trouper.bus.mail import Mail
from trouper.errors import BrokerError
from trouper.loops import PerLoop, cancel, within
from trouper.runtime.broker import open_bus
from trouper.runtime.prompting import Prompts
from trouper.runtime.run import Run, no_worker
from trouper.runtime.settings import VARIABLES, Settings
from trouper.runtime.submitting import Submission, Submitter
from trouper.runtime.tellers import Tellers

log = logging.getLogger("trouper")
_CANCEL_WAIT = 5
_LONG_WAIT = 10


@asynccontextmanager
async def _open_host(_: object) -> AsyncIterator[tuple[Host, Submitter, Tellers]]:
    settings = Settings.load()
    async with open_bus(settings) as bus, Host(bus, settings.timing) as host, Tellers(host) as tellers:
        yield host, Submitter(bus), tellers


_hosts = PerLoop(_open_host)


async def _host() -> tuple[Host, Submitter, Tellers]:
    """Files are read once for each folder and environment, and not for each run."""
    return await _hosts.get((os.getcwd(), *map(os.environ.get, VARIABLES.values())))  # noqa: PTH109


async def run(agent: AgentSpec, submission: Submission, deps: object) -> Result:
    agent.check(submission.task)
    host, submitter, tellers = await _host()
    await submitter.handle(submission)
    return await _Script(host, tellers, agent, submission, deps).run()


async def stream(agent: AgentSpec, submission: Submission, deps: object) -> AsyncGenerator[Event]:
    agent.check(submission.task)
    host, submitter, tellers = await _host()
    handle = await submitter.handle(submission)
    running: list[asyncio.Task[Result]] = []
    has_ended = False

    def begin() -> None:
        running.append(asyncio.create_task(_Script(host, tellers, agent, submission, deps).run()))
        running[0].add_done_callback(lambda _: feed.miss())

    try:
        async with host.bus.events.feed(submission.address) as feed, aclosing(handle.follow(feed)) as events:
            async for event in events:
                if event:
                    yield event
                elif not running:
                    begin()  # Only now, with the reader in place, so that no token is missed.
                elif has_ended:
                    break
                elif has_ended := running[0].done():
                    feed.miss()  # The last read of the journal may have begun before the last write.
        if not running:
            begin()
        await running[0]
    finally:
        await cancel(running)


class _InScript(NamedTuple):
    """An agent whose caller is right here: it hears of an outage at once, and its run takes no worker's permit."""

    agent: AgentSpec
    host: str
    kind: str = AgentSpec.kind

    @property
    def name(self) -> str:
        return self.agent.name

    def activate(self, address: Address, deps: object) -> Session:
        return Session(self.agent, replace(self.agent.limits, concurrency=None, outage=0), address, deps, self.host)


class _Script:
    """The errand of seeing one run through."""

    def __init__(self, host: Host, tellers: Tellers, agent: AgentSpec, submission: Submission, deps: object) -> None:
        self._host = host
        self._tellers = tellers
        self._agent = agent
        self._submission = submission
        self._run_id = submission.run_id
        self._deps = deps
        self._outcome: Result | BaseException | None = None
        self._lookouts: dict[Address, asyncio.Task[None]] = {}
        self._toolset_visits: set[asyncio.Task[None]] = set()
        self._missed: set[str] = set()
        self._prompts = Prompts(host.bus, self._on_prompt_end)
        self._retry_at = 0.0
        self._accounts: set[Address] = set()
        self._reserved: tuple[str, int] | None = None
        self._is_paused = self._has_looked = False
        is_new = submission.is_new and submission.address.session is None
        self._visit = Visit(host, _InScript(agent, host.id), submission.address, deps, self, is_new=is_new)

    async def run(self) -> Result:
        if await self._submission.overtakes(self._host.bus):  # The owner must hear of it, and this process is not that.
            self._visit.has_delivered = True
            await self._submission.post(self._host.bus)
        visiting = self._host.visit(self._visit)
        try:
            await asyncio.shield(visiting)
            await asyncio.gather(*self._toolset_visits)
        except asyncio.CancelledError:
            if self._visit.has_delivered and not isinstance(self._outcome, Result):
                await self._cancel(visiting)
            raise
        finally:
            self._visit.leave()  # It may be finishing another run's call, and does so without this caller.
            await cancel(self._lookouts.values())
            await self._prompts.close()
        await self._tellers.calm(self._accounts)
        if not isinstance(self._outcome, Result):
            raise self._outcome or AssertionError("the visit ended before its errand")
        if self._outcome.status != "completed":
            raise RunFailed(self._outcome)
        return self._outcome.typed(self._submission.output)

    async def _cancel(self, visiting: asyncio.Task[None]) -> None:
        async def on_this_host() -> None:
            await Run(self._host.bus, self._run_id, "").cancel()
            await asyncio.wait([visiting, *self._toolset_visits])

        async def on_a_new_host() -> None:
            async with _open_host(None) as (host, _, _):
                await Run(host.bus, self._run_id, "").cancel()
                await host.visit(
                    Visit(
                        host,
                        _InScript(self._agent, host.id),
                        self._submission.address,
                        self._deps,
                        _Until(self.is_over),
                    )
                )

        # A loop that is ending cancels every task at once, the visit's and the connection's among them.
        if not visiting.cancelling():
            with suppress(asyncio.CancelledError):
                await within(_CANCEL_WAIT, on_this_host())
        if visiting.cancelling():
            with suppress(BrokerError):
                await within(_CANCEL_WAIT, on_a_new_host())

    def mail(self, session: Session) -> Mail | None:
        """A new task waits outside until the session is free: queued, it would be repeated if the script failed."""
        state, is_first, self._has_looked = session.state, not self._has_looked, True
        session.scene.expected = {self._run_id: self._submission.output} if self._submission.output else {}
        if is_first and (wake := state.turn and spending.wake(state.turn)):  # The code's cap may be higher by now.
            return wake
        is_settled = state.claims.may_have(self._run_id) or not state.claims.admits(self._submission.task.user)
        is_settled |= self._submission.task.if_busy != "queue"
        return self._submission.mail if is_settled or not (state.turn or state.next_due(time.time())) else None

    def is_over(self, session: Session) -> bool:
        return bool(session.state.results.get(self._run_id) or self._waiting(session))

    def _waiting(self, session: Session) -> RunWaiting | None:
        turn = session.state.turn
        if turn and turn.id != self._run_id and turn.id in session.state.paused and not turn.asking:
            advice = f"Run `trouper runs resume {turn.id}` (or cancel), then run this again."
            paused = RunWaiting(f"The session waits for the run {turn.id}, which is paused. {advice}", turn.id)
            return None if turn.calls_in(Phase.RUNNING) else paused
        if turn and turn.parked and turn.parked.hold:
            advice = f"Then {self._what_next(session, turn)}."
            return RunWaiting(f"The run {turn.id} is parked. {turn.parked.reason} {advice}", turn.id)
        if not (turn and turn.calls and turn.questions()) or turn.calls_in(Phase.RUNNING) or turn.calls_in(Phase.DUE):
            return None
        if 0 < approvals.next_expiry(turn) <= time.time() or turn.consulting or self._prompts.can_ask:
            return None
        asked = turn.questions()[0]
        why = f"whether to repeat {asked.tool}, which a crash left in doubt" if asked.in_doubt else f"on {asked.tool}"
        what, how = f"decide {why}.", f"`trouper approvals approve {asked.request_id}` (or deny)"
        if question := question_in(asked.tool, asked.arguments):
            what, how = f"answer {question!r}.", f"`trouper approvals answer {asked.request_id} TEXT`"
        advice = f"Answer with {how}, then {self._what_next(session, turn)}."
        return RunWaiting(f"The run {turn.id} waits for a person to {what} {advice}", turn.id)

    def _what_next(self, session: Session, turn: Turn) -> str:
        if turn.id == self._run_id or self._run_id in session.state.queue:
            return f"run it again with id={given_id(self._run_id)!r}"
        return "send this message again, since it was not stored"

    def watch(self, session: Session) -> None:
        self._outcome = session.state.results.get(self._run_id) or self._waiting(session) or self._outcome
        if (is_paused := self._run_id in session.state.paused) and not self._is_paused:
            log.warning("The run is paused until `trouper runs resume %s`.", self._run_id)
        self._is_paused = is_paused
        turn = session.state.turn
        self._prompts.show(turn.questions() if turn and turn.calls and not self._visit.has_left else ())
        if turn and turn.retry_at > max(self._retry_at, time.time() + _LONG_WAIT):
            self._retry_at = turn.retry_at
            log.warning("The run waits %.0f s, as it was told to, before it asks again.", turn.retry_at - time.time())
        awaited = [*(turn.executors() if turn else ()), *self._watch_accounts(turn)]
        for address in self._lookouts.keys() - awaited:
            self._lookouts.pop(address).cancel()
        for address in awaited if not self._visit.has_left else ():
            if address not in self._lookouts:
                look_out = self._attend if address.name == ACCOUNTS.name else self._look_out
                self._lookouts[address] = asyncio.create_task(look_out(address))
                self._lookouts[address].add_done_callback(self._leave_if_failed)

    def _watch_accounts(self, turn: Turn | None) -> list[Address]:
        """Each that the run has written to is stirred when a reservation moves on. Returns the one it waits for."""
        held, is_parked = turn.reservation if turn else None, bool(turn and turn.parked and turn.parked.hold)
        if (reserved := (held.id, len(held.grants)) if held else None) != self._reserved:
            self._reserved = reserved
            for address in self._accounts:
                self._tellers.stir(address)
        awaited = [address_of(held.awaited)] if held and held.awaited and not is_parked else []
        self._accounts.update(awaited)
        return awaited

    async def _attend(self, address: Address) -> None:
        told = "The run waits for %s, which has no room just now. `trouper budgets list` shows what is used and held."
        mention = asyncio.get_running_loop().call_later(_LONG_WAIT, log.warning, told, address.session)
        try:
            await self._tellers.attend(address)
        finally:
            mention.cancel()

    async def _look_out(self, address: Address) -> None:
        """A toolset's call is left to the workers that host it. If none does, it runs here."""
        bus = self._host.bus
        while await bus.roster.is_hosted(address.name):  # noqa: ASYNC110
            await asyncio.sleep(1)
        if toolset := self._agent.kit.toolsets.get(address.name):
            errand = _Until(lambda execution: execution.is_answered)
            visiting = self._host.visit(Visit(self._host, toolset, address, self._deps, errand))
            visiting.add_done_callback(self._on_toolset_visit_end)
            self._toolset_visits.add(visiting)
        elif address.name not in self._missed:
            self._missed.add(address.name)
            log.warning("%s", await no_worker(bus, address.name))

    def _on_toolset_visit_end(self, visiting: asyncio.Task[None]) -> None:
        self._toolset_visits.remove(visiting)
        self._leave_if_failed(visiting)

    def _on_prompt_end(self, task: asyncio.Task[None]) -> None:
        self._leave_if_failed(task)
        self._visit.stir()  # The terminal may have closed.

    def _leave_if_failed(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and task.exception():  # The answer will not come.
            self._outcome = task.exception()
            self._visit.leave()


class _Until(NamedTuple):
    """The errand of stepping an actor that already has its mail."""

    is_done: Callable[[Any], bool]

    def mail(self, behavior: Any) -> None:
        return None

    def is_over(self, behavior: Any) -> bool:
        return self.is_done(behavior)

    def watch(self, behavior: Any) -> None:
        pass
