"""`connect()`, and the blocking form of the client."""

from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterator
from contextlib import AsyncExitStack
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, Unpack

from trouper.actors.runs.runnable import Runnable
from trouper.runtime import background
from trouper.runtime.broker import open_bus
from trouper.runtime.client import Client
from trouper.runtime.groups import Group
from trouper.runtime.mapping import Inputs
from trouper.runtime.run import Run
from trouper.runtime.sessions.files import Source
from trouper.runtime.sessions.session import Session
from trouper.runtime.settings import BrokerOptions, Settings, Urls
from trouper.runtime.submitting import TaskOptions, TimedDetails

P = ParamSpec("P")
T = TypeVar("T")


class _Blocking:
    def __init__(self, inner: object) -> None:
        self.inner = inner


def _waits(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[_Blocking, P], T]:
    @wraps(method)
    def blocking(self: _Blocking, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return background.wait(method(self.inner, *args, **kwargs))

    return blocking


def _iterates(
    method: Callable[Concatenate[Any, P], AsyncGenerator[T]],
) -> Callable[Concatenate[_Blocking, P], Generator[T]]:
    @wraps(method)
    def blocking(self: _Blocking, /, *args: P.args, **kwargs: P.kwargs) -> Generator[T]:
        return background.iterate(method(self.inner, *args, **kwargs))

    return blocking


class SyncRun(_Blocking):
    """`Run`, with methods that block."""

    inner: Run
    info = _waits(Run.info)
    events = _waits(Run.events)
    cancel = _waits(Run.cancel)
    pause = _waits(Run.pause)
    resume = _waits(Run.resume)
    signal = _waits(Run.signal)
    result = _waits(Run.result)
    export = _waits(Run.export)
    stream = _iterates(Run.stream)

    @property
    def id(self) -> str:
        return self.inner.id

    def retry(self, input: object = None) -> "SyncRun":
        return SyncRun(background.wait(self.inner.retry(input)))

    def fork(self, id: str | None = None, *, step: int | None = None, cursor: str | None = None) -> "SyncRun":
        return SyncRun(background.wait(self.inner.fork(id, step=step, cursor=cursor)))


class SyncSession(_Blocking):
    """`Session`, with methods that block."""

    inner: Session
    exists = _waits(Session.exists)
    state = _waits(Session.state)
    page = _waits(Session.page)
    append = _waits(Session.append)
    instruct = _waits(Session.instruct)
    set_state = _waits(Session.set_state)
    switch_skill = _waits(Session.switch_skill)
    clear = _waits(Session.clear)
    export = _waits(Session.export)

    @property
    def name(self) -> str:
        return self.inner.name

    @property
    def id(self) -> str:
        return self.inner.id

    @property
    def run(self) -> SyncRun | None:
        return SyncRun(self.inner.run) if self.inner.run else None

    def fork(
        self, new_id: str, run: SyncRun | str | None = None, *, step: int | None = None, cursor: str | None = None
    ) -> "SyncSession":
        of = run.id if isinstance(run, SyncRun) else run
        return SyncSession(background.wait(self.inner.fork(new_id, of, step=step, cursor=cursor)))


class SyncGroup(_Blocking):
    """`Group`, with methods that block."""

    inner: Group
    progress = _waits(Group.progress)
    results = _iterates(Group.results)
    cancel = _waits(Group.cancel)
    retry = _waits(Group.retry)

    @property
    def id(self) -> str:
        return self.inner.id


class SyncClient(_Blocking):
    """`Client`, with methods that block."""

    inner: Client
    runs = _waits(Client.runs)
    sessions = _waits(Client.sessions)
    history = _waits(Client.history)
    tap = _iterates(Client.tap)
    approvals = _waits(Client.approvals)
    approve = _waits(Client.approve)
    deny = _waits(Client.deny)
    answer = _waits(Client.answer)
    tell = _waits(Client.tell)
    ask = _waits(Client.ask)
    why_unhosted = _waits(Client.why_unhosted)
    workers = _waits(Client.workers)
    backlog = _waits(Client.backlog)
    ps = _waits(Client.ps)
    dead_letters = _waits(Client.dead_letters)
    dead_letter = _waits(Client.dead_letter)
    drop_dead_letter = _waits(Client.drop_dead_letter)
    groups = _waits(Client.groups)
    schedule = _waits(Client.schedule)
    schedules = _waits(Client.schedules)
    unschedule = _waits(Client.unschedule)
    budgets = _waits(Client.budgets)
    budget = _waits(Client.budget)
    raise_budget = _waits(Client.raise_budget)
    unsubscribe = _waits(Client.unsubscribe)
    prune = _waits(Client.prune)

    def submit(self, agent: Runnable, input: object, **options: Unpack[TaskOptions]) -> SyncRun:
        return SyncRun(background.wait(self.inner.submit(agent, input, **options)))

    def run(self, id: str, *, output: Any = None) -> SyncRun:
        return SyncRun(self.inner.run(id, output=output))

    def session(self, agent: Runnable, id: str) -> SyncSession:
        return SyncSession(self.inner.session(agent, id))

    def import_session(self, agent: Runnable, id: str, source: Source, *, user: str | None = None) -> SyncSession:
        return SyncSession(background.wait(self.inner.import_session(agent, id, source, user=user)))

    def map(
        self, agent: Runnable, inputs: Inputs, *, id: str | None = None, **options: Unpack[TimedDetails]
    ) -> SyncGroup:
        send = partial(self.inner.map, agent, id=id, **options)
        return SyncGroup(
            background.feed(send, inputs) if isinstance(inputs, Iterator) else background.wait(send(inputs))
        )

    def group(self, id: str, *, output: Any = None) -> SyncGroup:
        return SyncGroup(self.inner.group(id, output=output))

    def retry_dead_letter(self, id: str, input: object = None) -> SyncRun | None:
        run = background.wait(self.inner.retry_dead_letter(id, input))
        return SyncRun(run) if run else None


class Connecting:
    """Use it in `async with` or `with`, which gives the client."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Client:
        return Client(await self._stack.enter_async_context(open_bus(self._settings)))

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    def __enter__(self) -> SyncClient:
        return SyncClient(background.wait(self.__aenter__()))

    def __exit__(self, *_: object) -> None:
        background.wait(self.__aexit__())

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise AttributeError(f"To call {name}, write `with trouper.connect() as client:`, or `async with`.")


def connect(url: Urls | None = None, **options: Unpack[BrokerOptions]) -> Connecting:
    """A client, by `async with` or by `with`. The broker is `url`, else `NATS_URL`, else the embedded one."""
    return Connecting(Settings.load(url=url, **options))
