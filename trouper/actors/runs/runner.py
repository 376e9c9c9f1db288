"""The life of a run: accepted once, started in its turn, held, stopped, ended, and its result told."""

from abc import abstractmethod
from typing import Any, ClassVar, Generic, Literal, Self

from pydantic import ValidationError

from trouper.actors.kernel.behavior import Behavior, Decisions, Fact, Refuse
from trouper.actors.runs import facts, limiter
from trouper.actors.runs.result import FinalStatus, Result, Standing
from trouper.actors.runs.state import RunsState, T
from trouper.actors.runs.task import CANCEL, EXPIRE, PAUSE, RESUME, Brief, Task, was_pruned
from trouper.bus.address import Address, given_id
from trouper.bus.lanes import TASK, WORK, ranked
from trouper.bus.mail import Letter, Mail, Reply
from trouper.bus.public import INTERNAL_FIELDS
from trouper.errors import Conflict, TrouperError, UsageError, explain

ENDED = "ended"
_MAX_QUEUED = 256  # Further tasks for a busy session wait in the broker.
_DEEPEST = 50
_TASK_FIELDS = ", ".join(["id", "reply_to", *(each for each in Task.model_fields if each not in INTERNAL_FIELDS)])
_TOO_LATE = "The run reached its deadline before it could start."


def tell(task: Brief, result: Result) -> Decisions:
    """Give a result to the task's parent and to its group."""
    if task.parent:
        mail = Mail(ENDED, result.run_id, result.model_dump())
        yield Letter(Address.of_run(task.parent), ranked(WORK, task.priority), mail)
    if task.group:
        yield Standing(result.run_id, result).note(*task.group)


def refuse(
    address: Address, mail: Mail, error: TrouperError, fingerprint: str | None = None, *, is_repeat: bool = False
) -> Decisions:
    """If the mail is a task, whoever waits for its run must see it end. A repeat's id is another task's."""
    if mail.kind != TASK:
        yield Refuse(mail, error)
        return
    run_id = address.run_id(mail.id)
    ended = facts.Errored(run_id=run_id, status="failed", error=str(error), accepted=False, fingerprint=fingerprint)
    try:
        task = Task.model_validate(mail.body)
    except ValidationError:
        task = Task(input=None)
    if not task.parent:
        yield Refuse(mail, error, run_id=None if is_repeat else run_id)
    if not is_repeat:
        yield ended
    yield from tell(task.model_copy(update={"group": None}) if is_repeat else task, ended.result)


class Runner(Behavior, Generic[T]):
    stop_wait: ClassVar[float]
    """How long a run that is stopping waits for what it has in flight."""

    def __init__(self, address: Address, state: RunsState[T], seconds: float | None, concurrency: int | None) -> None:
        self.runs = state
        self._address = address
        self._seconds = seconds
        self._permits = limiter.Permits(address, state, concurrency)

    @abstractmethod
    def _on_mail(self, mail: Mail, now: float) -> Decisions:
        """Mail that is particular to this kind of actor."""

    @abstractmethod
    def _proceed(self, turn: T, now: float) -> Decisions:
        """The run's next move, as for `advance`."""

    @abstractmethod
    def _is_busy(self, turn: T) -> bool:
        """Whether anything is in flight."""

    @abstractmethod
    def _interrupt(self, turn: T) -> Decisions:
        """Ask what is in flight to stop."""

    def _give_up(self, turn: T) -> Decisions:
        """Close whatever has not stopped."""
        return iter(())

    def _is_idle(self, turn: T) -> bool:
        """Whether the run only waits for a person."""
        return False

    def _checked(self, task: Task) -> Task:
        """Raise `UsageError` for a task that this actor cannot take."""
        return task

    def apply(self, fact: Fact) -> None:
        self.runs.apply(fact)

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.runs.claims.restore(snapshot)

    def needs_past(self, news: Mail | Fact) -> bool:
        if not self.runs.claims.packed:
            return False
        if not isinstance(news, Mail):
            return self.runs.needs_past(news)
        # Not for an expiry, which follows every task that has a deadline. A task that misses its own still ends late.
        return news.kind in (TASK, CANCEL, PAUSE, RESUME) and (
            bool(news.body.get("retry_of")) or self.runs.claims.may_have_left_out(self._address.run_id(news.id))
        )

    def recall(self, past: Self) -> None:
        self.runs.recall(past.runs)

    def receive(self, mail: Mail, now: float) -> Decisions:
        try:
            if mail.kind == TASK:
                yield from self._on_task(mail, now)
            elif mail.kind in (CANCEL, EXPIRE, PAUSE, RESUME):
                run_id = self._address.run_id(mail.id)
                if run_id not in self.runs.results and not self.runs.claims.is_pruned(run_id):
                    yield from self._on_order(mail.kind, run_id, now)
            elif mail.kind == limiter.GRANT:
                yield from self._permits.on_grant(mail.id)
            else:
                yield from self._on_mail(mail, now)
        except ValidationError as error:
            yield Refuse(mail, UsageError(f"This {mail.kind} message is not valid. {explain(error)}"))

    def _on_task(self, mail: Mail, now: float, screened: Task | None = None, *, is_over: bool = False) -> Decisions:
        """A task that was `screened` is stored as that, and known by what was sent. One that `is_over` only queues."""
        runs, run_id = self.runs, self._address.run_id(mail.id)
        is_repeat = run_id in runs.claims.fingerprints or runs.claims.is_pruned(run_id)
        fingerprint = "malformed"
        try:
            task = task_in(mail)
            fingerprint = task.fingerprint
            runs.claims.check(run_id, fingerprint, task.user)
            if task.retry_of and runs.claims.is_pruned(task.retry_of):
                raise Conflict(f"{was_pruned(task.retry_of)} A retry would repeat its calls, so submit it anew.")
            if task.depth > _DEEPEST:
                raise UsageError(
                    f"Runs are nested more than {_DEEPEST} deep. Does {self._address.name} start itself without end?"
                )
            task = screened or task
            task = task if is_repeat or is_over else self._checked(task)
        except (UsageError, Conflict) as error:
            mail = mail._replace(body=screened.model_dump(exclude_defaults=True)) if screened else mail
            yield from refuse(self._address, mail, error, fingerprint, is_repeat=is_repeat)
            return

        fields = vars(task) | {"run_id": run_id, "fingerprint": fingerprint, "reply_to": mail.reply_to}
        if not is_repeat:
            is_late = task.deadline is not None and task.deadline <= now
            must_wait = runs.turn or runs.queue or task.not_before or is_late or self._permits.limit
            busy_with = None if is_over or task.not_before else runs.turn
            yield facts.RunQueued.model_validate(fields) if must_wait or is_over else self._started(fields, now)
            if run_id in runs.paused:  # The pause came first, when readers had no run to pin it on.
                yield facts.RunPaused(run_id=run_id)
            if busy_with and task.if_busy == "reject":
                yield from self._end(run_id, "failed", error=f"The session is busy with {busy_with.id}.", cause="busy")
            elif busy_with and task.if_busy == "interrupt" and not busy_with.stopping:
                yield from self._stop(busy_with, "cancelled", f"It was interrupted by {run_id}.", now)
            return
        if was_overtaken := runs.claims.fingerprints[run_id] is None:
            yield facts.RunSkipped.model_validate(fields)
        if was_overtaken or (task.parent and run_id in runs.results):  # A person may have retried before the parent.
            yield from tell(task, runs.results[run_id])
        if mail.reply_to and run_id in runs.results:
            yield Reply(mail.reply_to, runs.results[run_id].as_reply())
        elif mail.reply_to and mail.reply_to not in runs.reply_to[run_id]:
            yield facts.RunJoined(run_id=run_id, reply_to=mail.reply_to)

    def _started(self, fields: dict[str, Any], now: float) -> facts.RunStarted:
        deadlines = (fields["deadline"], self._seconds and now + self._seconds)
        return facts.RunStarted.model_validate(fields | {"deadline": min(filter(None, deadlines), default=None)})

    def _on_order(self, kind: str, run_id: str, now: float) -> Decisions:
        """An order may overtake its task, which then finds its run paused, or over."""
        runs = self.runs
        turn = runs.turn if runs.turn and runs.turn.id == run_id else None
        if kind == PAUSE and run_id not in runs.paused:
            yield facts.RunPaused(run_id=run_id)
        elif kind == RESUME and (run_id in runs.paused or (turn and runs.is_held(turn, now))):
            yield facts.RunResumed(run_id=run_id)
        elif kind == EXPIRE and not runs.claims.may_have(run_id):
            yield from self._end(run_id, "failed", error=_TOO_LATE)
        elif kind == CANCEL and turn is None:
            yield from self._end(run_id, "cancelled")
        elif kind == CANCEL and turn and not turn.stopping:
            yield from self._stop(turn, "cancelled", None, now)

    def advance(self, now: float) -> Decisions:
        runs, turn = self.runs, self.runs.turn
        if runs.expiring and (late := next((id for id, deadline in runs.expiring.items() if deadline <= now), None)):
            yield from self._end(late, "failed", error=_TOO_LATE)
        elif turn is None:
            queued = runs.next_due(now)
            if (yield from self._permits.obtain(queued)) and queued:
                yield self._started(vars(queued), now)
        elif stopping := turn.stopping:
            if now >= stopping.until or not self._is_busy(turn):
                yield from self._give_up(turn)
                yield from self._end(turn.id, stopping.status, error=stopping.reason, attempts=stopping.attempts)
        elif turn.start.retry_of and (earlier := runs.completed_before(turn)):
            yield from self._end(turn.id, "completed", output=earlier.output)
        elif turn.start.deadline and now >= turn.start.deadline:
            reason = (
                "The run passed its deadline or its time limit. Give a later `deadline`, or raise Limits(seconds=...)."
            )
            yield from self._stop(turn, "failed", reason, now)
        elif runs.is_held(turn, now) or self._is_idle(turn):
            if not self._is_busy(turn):
                yield from self._permits.obtain(None)
        elif not (self._permits.limit or runs.permit) or (yield from self._permits.obtain(turn.start)):
            yield from self._proceed(turn, now)

    def _stop(
        self, turn: T, status: Literal["cancelled", "failed"], reason: str | None, now: float, attempts: int = 0
    ) -> Decisions:
        until = now + self.stop_wait
        yield facts.RunStopping(run_id=turn.id, status=status, reason=reason, until=until, attempts=attempts)
        yield from self._interrupt(turn)

    def _end(
        self, run_id: str, status: FinalStatus, *, attempts: int = 0, traceback: str | None = None, **details: Any
    ) -> Decisions:
        """A run that is given up after `attempts` becomes a dead letter, unless it has a parent to see to it."""
        runs = self.runs
        task: Brief | None = runs.queue.get(run_id)
        if runs.turn and runs.turn.id == run_id:
            task, details["usage"] = runs.turn.start, runs.turn.usage
        ended = (facts.Errored if status == "failed" else facts.Finished)(
            run_id=run_id,
            status=status,
            accepted=task is not None,
            fingerprint=runs.claims.fingerprints.get(run_id),
            **details,
        )
        if task and attempts and not task.parent:
            mail = Mail(TASK, given_id(run_id), task.model_dump(include=set(Task.model_fields), exclude_defaults=True))
            yield Refuse(mail, TrouperError(ended.error), attempts, traceback, run_id)
        if runs.permit and runs.permit.run_id == run_id:
            yield from self._permits.obtain(None)
        subjects = runs.reply_to.get(run_id, [])
        yield ended
        for subject in subjects:
            yield Reply(subject, ended.result.as_reply())
        if task:
            yield from tell(task, runs.results[run_id])

    def deadline(self, now: float) -> float | None:
        runs, turn = self.runs, self.runs.turn
        if turn is None:
            times = [*runs.delayed.values()]
        elif turn.stopping:
            times = [turn.stopping.until]
        else:
            times = [turn.start.deadline or 0, (turn.parked and turn.parked.until) or 0, self._next_try(turn, now)]
        return min((each for each in (*times, *runs.expiring.values()) if each > now), default=None)

    def _next_try(self, turn: T, now: float) -> float:
        """When the run has a move of its own to make, or 0."""
        return 0

    def trouble(self) -> tuple[str, float] | None:
        parked = self.runs.turn.parked if self.runs.turn else None
        if parked and parked.until and not parked.hold:  # A budget that is spent is working as it should.
            return f"Runs are parked. {parked.reason}", parked.until
        return None

    def lane(self) -> str:
        task = self.runs.turn.start if self.runs.turn else self.runs.next_due(float("inf"))
        return ranked(WORK, task.priority) if task else WORK

    def is_full(self) -> bool:
        return len(self.runs.queue) - len(self.runs.delayed) >= _MAX_QUEUED

    def expects_more(self) -> bool:
        return self._address.session is not None or self.runs.turn is not None


def task_in(mail: Mail) -> Task:
    try:
        return Task.model_validate(mail.body)
    except ValidationError as error:
        raise UsageError(f"The task is not valid ({explain(error)}). Its fields are {_TASK_FIELDS}.") from None
