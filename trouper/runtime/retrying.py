"""Dead letters, and next attempts: at a run that failed, or at mail that could not be handled."""

from contextlib import aclosing, suppress
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json

from trouper.actors.agent.consulting import VETO
from trouper.actors.custom.actor import MESSAGE
from trouper.actors.kernel import dead
from trouper.actors.kernel.dead import DeadLetter
from trouper.actors.runs.result import Standing
from trouper.actors.runs.task import Task, retry_id
from trouper.bus.address import Address, check_name
from trouper.bus.bus import Bus
from trouper.bus.lanes import TASK, WORK
from trouper.bus.mail import Letter, Mail
from trouper.bus.public import INTERNAL_FIELDS
from trouper.errors import Conflict, NotFound, UsageError, explain
from trouper.runtime.patience import patience
from trouper.runtime.run import Run
from trouper.runtime.submitting import Submission, Submitter
from trouper.values import storable


async def letters(bus: Bus, limit: int | None) -> list[DeadLetter]:
    found: dict[str, DeadLetter] = {}
    async with aclosing(bus.notes.read(DeadLetter, dead.topic("*"))) as notes:
        async for noted in notes:
            if len(found) == limit:
                break
            found[noted.topic] = noted.value
    return list(found.values())


async def letter(bus: Bus, id: str) -> DeadLetter:
    if noted := await bus.notes.get(DeadLetter, dead.topic(check_name(id, "dead letter's id"))):
        return noted.value
    raise NotFound(f"There is no dead letter {id}. `trouper dlq list` shows them.")


async def drop(bus: Bus, id: str) -> None:
    if noted := await bus.notes.get(DeadLetter, dead.topic(id)):
        await bus.notes.drop(noted)


async def retry_run(bus: Bus, run: Run, input: object) -> Run:
    if (status := (await run.info()).status) not in ("failed", "cancelled"):
        raise Conflict(f"The run {run.id} is {status}. Only one that failed or was cancelled can be retried.")
    async with patience(bus):
        attempt = Run(bus, run.address.run_id(retry_id(run.id)))
        made = await attempt.events()
        fields = next((each.data for each in await run.events() if "attachments" in each.data), None)
        if fields is None and (noted := await bus.notes.get(DeadLetter, dead.topic(dead.letter_id(run.id)))):
            fields = _fields_in(noted.value.original)
        if fields is None and made and input is None:
            return attempt
        taken = Conflict(f"The run {run.id} has been retried with other input. Retry that attempt, {attempt.id}.")
        if fields is None:
            raise taken if made else Conflict(f"The task of {run.id} is still queued, or its dead letter was dropped.")
        if input is None and fields.get("input") is None and (await run.result()).cause == VETO:
            raise UsageError(f"A hook refused the input of {run.id}, so it was not stored. Give it to the retry again.")
        task = _next_task(fields, input, run.id)
        try:
            attempt = await _submit(bus, run.address, retry_id(run.id), task)
        except Conflict as error:
            raise taken if made else error from None
        if task.group:
            await bus.notes.replace(Standing(attempt.id, None).note(*task.group), 0)  # Unless it has ended already.
            if old := await bus.notes.get(Standing, Standing(run.id, None).topic(*task.group)):
                await bus.notes.drop(old)
        await drop(bus, dead.letter_id(run.id))
    return attempt


async def retry_letter(bus: Bus, letter: DeadLetter, input: object) -> Run | None:
    if letter.run_id:
        return await retry_run(bus, Run(bus, letter.run_id), input)
    if letter.kind not in (TASK, MESSAGE):
        raise UsageError(f"The letter {letter.id} is Trouper's own mail, which cannot be retried. Drop it.")
    id, fields, attempt = f"retry-{letter.id}", _fields_in(letter.original), None
    async with patience(bus):
        if letter.kind == TASK:
            to = letter.to if letter.to.session else Address.solo(letter.to.name, id)
            own = {name: value for name, value in fields.items() if name not in INTERNAL_FIELDS}
            attempt = await _submit(bus, to, id, _next_task(own, input, letter.id))
        else:
            # The first id stays, so that the handler is given the same idempotency key.
            body = {"retry_of": letter.mail_id} | fields | {"failures": 0, "gave_up": None}
            body |= {} if input is None else {"value": storable(input, "The input")}
            await bus.mailboxes.post(Letter(letter.to, WORK, Mail(MESSAGE, id, body)))
        await drop(bus, letter.id)
    return attempt


def _fields_in(original: bytes) -> dict[str, Any]:
    """As many as can be made out."""
    with suppress(ValueError):
        text = original.decode("utf-8-sig")
        return from_json(text) if text.lstrip().startswith("{") else {"input": text}
    return {}


def _next_task(fields: dict[str, Any], input: object, retry_of: str) -> Task:
    kept = {name: value for name, value in fields.items() if name in Task.model_fields}
    kept |= {"retry_of": retry_of, "deadline": None, "not_before": None}
    try:
        return Task.model_validate(kept if input is None else kept | {"input": storable(input, "The input")})
    except ValidationError as error:
        advice = "Give a corrected input." if input is None else "Submit it anew."
        raise UsageError(f"The task cannot be retried as it is ({explain(error)}). {advice}") from None


async def _submit(bus: Bus, address: Address, id: str, task: Task) -> Run:
    return await Submitter(bus).submit(Submission(address, id, address.run_id(id), task, task.fingerprint))
