"""Actors that users define."""

import asyncio
import copy
import dataclasses
import json
import random

import pytest
from pydantic import BaseModel

import trouper
from tests.support.waiting import first, logged, until
from trouper import Actor, ActorContext, ActorError, Agent, UsageError, handler, patch
from trouper.testing import ScriptedModel


class Add(BaseModel):
    amount: int


@dataclasses.dataclass
class Note:
    text: str


class Total(BaseModel):
    total: int


class Counter(Actor):
    total: int = 0
    notes: list[str] = []

    @handler
    async def add(self, message: Add, ctx: ActorContext) -> Total:
        before = self.total
        await asyncio.sleep(0)
        self.total = before + message.amount
        if ctx.key == "child":
            ctx.tell(Counter, "parent", message)
        if self.total < 0:
            raise ValueError("overdrawn")
        return Total(total=self.total)

    @handler
    def note(self, message: Note) -> str:
        self.notes.append(message.text)
        return message.text


async def test_messages_from_many_senders_are_each_handled_once_and_one_at_a_time(client, serve):
    await asyncio.gather(serve(Counter), serve(Counter), serve(Counter))
    answers = await asyncio.gather(*(client.ask(Counter, "k", Add(amount=1), timeout=None) for _ in range(500)))
    assert sorted(each.total for each in answers) == list(range(1, 501))
    assert await client.ask("counter", "other", Add(amount=2)) == {"total": 2}


async def test_mail_waits_for_a_worker_and_state_outlives_it(client):
    for id in ("a", "a", "b"):
        await client.tell(Counter, "k", Add(amount=5), id=id)
    for expected in (11, 12):
        async with trouper.Worker(Counter):
            assert await client.ask(Counter, "k", Add(amount=1)) == Total(total=expected)


async def test_a_handler_that_raises_changes_and_sends_nothing(client, serve):
    await serve(Counter)
    with pytest.raises(ActorError, match="ValueError: overdrawn"):
        await client.ask(Counter, "child", Add(amount=-5))
    assert await client.ask(Counter, "child", Add(amount=2)) == Total(total=2)
    assert await client.ask(Counter, "parent", Add(amount=0)) == Total(total=2)
    (dead,) = await client.dead_letters()
    assert (dead.cause, json.loads(dead.original)["value"]) == ("ValueError: overdrawn", {"amount": -5})


async def test_a_step_stores_what_it_changed_and_not_the_whole_state(client, bus, serve):
    await serve(Counter)
    sizes = []
    for key, count in (("a", 100), ("b", 200)):
        for _ in range(count):
            await client.ask(Counter, key, Note("x" * 1000))
        sizes.append((await bus.streams.state(bus.subjects.journal_stream))["bytes"] - sum(sizes))
    assert 1.9 < sizes[1] / sizes[0] < 2.1


async def test_a_large_answer_arrives(client, serve):
    await serve(Counter)
    assert len(await client.ask(Counter, "k", Note("x" * 3_000_000))) == 3_000_000


async def test_an_answer_sent_while_the_asker_was_away_is_found(broker, client, serve):
    asking = asyncio.create_task(client.ask(Counter, "k", Add(amount=1), timeout=None))
    await until(client.backlog)
    connection = client._bus.connection
    reconnect, back = connection._connect, asyncio.Event()

    async def late(servers):
        await back.wait()
        await reconnect(servers)

    connection._connect = late
    broker.restart()
    async with trouper.Worker(Counter), trouper.connect() as other:
        await first(other.tap(since="1m"), "actor.message.after")
    back.set()
    assert await asking == Total(total=1)


async def test_state_that_new_code_cannot_read_parks_the_actor_untouched(hasty, client, bus, caplog):
    class Changed(Actor):
        actor_name = "counter"
        total: list[int] = []
        add = Counter.add

    async with trouper.Worker(Counter):
        await client.ask(Counter, "k", Add(amount=1))
    end = await bus.journal.end()
    async with trouper.Worker(Changed):
        await client.tell(Counter, "k", Add(amount=1))
        await logged(caplog, "counter:k is parked, with its mail and journal intact: The stored state does not fit")
    assert await bus.journal.end() == end
    async with trouper.Worker(Counter):
        assert await client.ask(Counter, "k", Add(amount=1)) == Total(total=3)


async def test_mail_of_the_wrong_kind_is_refused_with_the_reason(client, serve):
    await serve(Counter, Agent("agent", model=ScriptedModel()))
    with pytest.raises(UsageError, match="no handler for Total. It handles Add, Note"):  # noqa: RUF043
        await client.tell(Counter, "k", Total(total=1))
    with pytest.raises(UsageError, match="pydantic model or a dataclass"):
        await client.tell(Counter, "k", {"amount": 1})
    with pytest.raises(ActorError, match="no handler for Total"):
        await client.ask("counter", "k", Total(total=1))
    with pytest.raises(ActorError, match="is an agent"):
        await client.ask("agent", "k", Total(total=1))
    with pytest.raises(TimeoutError, match="No worker hosts 'absent'"):
        await client.ask("absent", "k", Add(amount=1), timeout=0.01)
    assert "is an actor, not an agent" in (await (await client.submit("counter", "Hi")).result()).error


def test_a_class_that_cannot_be_an_actor_is_refused():
    class Needy(Counter):
        owner: str

    class Untyped(Actor):
        @handler
        def take(self, message): ...

    for actor, message in ((Needy, "owner needs a default"), (Untyped, "must take a message"), (Actor, "no handlers")):
        with pytest.raises(UsageError, match=message):
            trouper.Worker(actor)


def random_value(chance, depth=0):
    kind = chance.randrange(6 if depth < 3 else 4)
    if kind < 4:
        return chance.choice([None, True, False, 0, 1, 1.0, 2, "", "a", "ab"])
    items = [random_value(chance, depth + 1) for _ in range(chance.randrange(5))]
    return items if kind == 4 else {chance.choice("abcde"): each for each in items}


def changed(chance, value):
    if chance.random() < 0.15:
        return random_value(chance, 2)
    if not isinstance(value, list | dict):
        return value
    items = [
        (key, changed(chance, each)) for key, each in (value.items() if isinstance(value, dict) else enumerate(value))
    ]
    if items and chance.random() < 0.3:
        moved = items.pop(chance.randrange(len(items)))
        items += [moved] * chance.randrange(2)
    if chance.random() < 0.3:
        items.insert(chance.randrange(len(items) + 1), ("new", random_value(chance, 2)))
    return dict(items) if isinstance(value, dict) else [each for _, each in items]


def test_a_patch_turns_any_state_into_any_other_exactly():
    chance = random.Random(3)
    for _ in range(20_000):
        old = {"state": random_value(chance)}
        new = {"state": changed(chance, old["state"])}
        patched = copy.deepcopy(old)
        patch.apply(patched, list(patch.diff(old, new, [])))
        assert json.dumps(patched) == json.dumps(new), old


@pytest.mark.parametrize("change", ["set", "front", "queue", "item"])
def test_a_small_change_to_a_large_collection_is_a_small_patch(change):
    old = [f"item {n}" for n in range(5000)]
    new = {
        "set": [*old[:2000], "new", *old[2001:3000], old[2000], *old[3000:]],
        "front": ["new", *old],
        "queue": [*old[1:], "new"],
        "item": [*old[:7], "new", *old[8:]],
    }[change]
    assert len(json.dumps(list(patch.diff({"items": old}, {"items": new}, [])))) < 200
