"""A run that executes in the calling process, on the same journal and by the same loop as on a worker."""

import asyncio
import logging
import os
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager

from trouper.actors.agent.session import Session
from trouper.actors.agent.spec import AgentSpec
from trouper.actors.agent.state import Phase
from trouper.actors.kernel.host import Host
from trouper.actors.kernel.visit import Visit
from trouper.actors.runs import Result, RunFailed, RunWaiting
from trouper.actors.tools.toolset import Execution
from trouper.bus.address import Address, given_id
from trouper.bus.events import Event
from trouper.bus.mail import Mail
from trouper.loops import PerLoop, cancel, within
from trouper.runtime.broker import open_bus
from trouper.runtime.run import Run, no_worker
from trouper.runtime.settings import VARIABLES, Settings
from trouper.runtime.submitting import Submission, is_repeat

log = logging.getLogger("trouper")
_CANCEL_WAIT = 5


@asynccontextmanager
async def _open_host(_: object) -> AsyncIterator[Host]:
    settings = Settings.load()
    async with open_bus(settings) as bus, Host(bus, settings.timing) as host:
        yield host


_hosts = PerLoop(_open_host)


async def _host() -> Host:
    """Files are read once for each folder and environment, and not for each run."""
    return await _hosts.get((os.getcwd(), *map(os.environ.get, VARIABLES.values())))  # noqa: PTH109


async def run(agent: AgentSpec, submission: Submission, deps: object) -> Result:
    agent.model.check()
    return await _Script(await _host(), agent, submission, deps).run()


async def stream(agent: AgentSpec, submission: Submission, deps: object) -> AsyncGenerator[Event]:
    agent.model.check()
    host = await _host()
    handle = Run(host.bus, submission.run_id, await submission.start_cursor(host.bus))
    running: list[asyncio.Task[Result]] = []

    def begin() -> None:
        running.append(asyncio.create_task(_Script(host, agent, submission, deps).run()))
        running[0].add_done_callback(lambda _: feed.miss())

    if not submission.is_new:
        await is_repeat(host.bus, submission)  # A conflict must come before any of the other run's events.
    try:
        async with host.bus.events.feed(submission.address) as feed, aclosing(handle.follow(feed)) as events:
            async for event in events:
                if event:
                    yield event
                elif not running:
                    begin()  # Only now, with the reader in place, so that no token is missed.
                elif running[0].done():
                    break
        if not running:
            begin()
        await running[0]
    finally:
        await cancel(running)


class _Script:
    """The errand of seeing one run through."""

    def __init__(self, host: Host, agent: AgentSpec, submission: Submission, deps: object) -> None:
        self._host = host
        self._agent = agent
        self._submission = submission
        self._run_id = submission.run_id
        self._deps = deps
        self._is_handed_in = False
        self._outcome: Result | RunWaiting | None = None
        self._lookouts: dict[Address, asyncio.Task[None]] = {}
        self._visits: set[asyncio.Task[None]] = set()
        self._missed: set[str] = set()

    async def run(self) -> Result:
        address = self._submission.address
        is_new = self._submission.is_new and address.session is None
        visit = Visit(self._host, self._agent, address, self._deps, self, is_new=is_new)
        visiting = asyncio.create_task(self._host.host(visit))
        try:
            await asyncio.shield(visiting)
            await asyncio.gather(*self._visits)
        except asyncio.CancelledError:
            if self._is_handed_in and not visiting.done():
                await within(_CANCEL_WAIT, self._cancel(visiting))
            raise
        finally:
            await cancel([visiting, *self._lookouts.values(), *self._visits])
        if not isinstance(self._outcome, Result):
            raise self._outcome or AssertionError("the visit ended before its errand")
        if self._outcome.status != "completed":
            raise RunFailed(self._outcome)
        return self._outcome

    async def _cancel(self, visiting: asyncio.Task[None]) -> None:
        await Run(self._host.bus, self._run_id, "").cancel()
        await asyncio.wait([visiting, *self._visits])

    def mail(self, session: Session) -> Mail | None:
        if self._run_id not in session.state.runs and self._waiting(session):
            return None  # To queue it would repeat it each time that the script is tried.
        self._is_handed_in = True
        return self._submission.mail

    def is_over(self, session: Session) -> bool:
        return bool(session.state.result_of(self._run_id) or self._waiting(session))

    def _waiting(self, session: Session) -> RunWaiting | None:
        turn = session.state.turn
        if not (turn and turn.calls and turn.questions()) or turn.calls_in(Phase.RUNNING) or turn.calls_in(Phase.DUE):
            return None
        asked = turn.questions()[0]
        why = f"whether to repeat {asked.tool}, which a crash left in doubt" if asked.in_doubt else f"on {asked.tool}"
        return RunWaiting(
            f"The run {turn.id} waits for a person to decide {why}. "
            f"Answer with `trouper approvals approve {asked.request_id}` (or deny), "
            f"then run it again with id={given_id(turn.id)!r}.",
            turn.id,
        )

    def watch(self, session: Session) -> None:
        self._outcome = session.state.result_of(self._run_id) or self._waiting(session)
        awaited = session.state.turn.executors() if session.state.turn else []
        for address in self._lookouts.keys() - awaited:
            self._lookouts.pop(address).cancel()
        for address in awaited:
            if address not in self._lookouts:
                self._lookouts[address] = asyncio.create_task(self._look_out(address))

    async def _look_out(self, address: Address) -> None:
        """A toolset's call is left to the workers that host it. If none does, it runs here."""
        bus = self._host.bus
        while await bus.roster.is_hosted(address.name):  # noqa: ASYNC110
            await asyncio.sleep(1)
        if toolset := self._agent.toolsets.get(address.name):
            visit = Visit(self._host, toolset, address, self._deps, _UntilAnswered())
            self._visits.add(asyncio.create_task(self._host.host(visit)))
        elif address.name not in self._missed:
            self._missed.add(address.name)
            log.warning("%s", await no_worker(bus, address.name))


class _UntilAnswered:
    def mail(self, execution: Execution) -> None:
        return None

    def is_over(self, execution: Execution) -> bool:
        return execution.is_answered

    def watch(self, execution: Execution) -> None:
        pass
