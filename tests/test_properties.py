"""Random lives of a real session, with no broker: this drives it as the kernel does. The model is scripted."""

import asyncio
import random
from collections import Counter

import pytest
from pydantic import BaseModel

from trouper import Agent, Limits, ModelError, hook, tool
from trouper.actors.agent.approvals import DECIDE
from trouper.actors.agent.conversation import Conversation
from trouper.actors.kernel.behavior import Fact
from trouper.actors.kernel.effects import Effects, current_bus
from trouper.actors.kernel.ledger import Draft, Ledger
from trouper.actors.runs.task import CANCEL, retry_id
from trouper.bus.address import Address, given_id
from trouper.bus.lanes import TASK
from trouper.bus.mail import Mail
from trouper.history import Cut, Full, StateMode, Strategy, Summary, TokenBudget, Window
from trouper.testing import ScriptedModel, call
from trouper.testing.scripted import check_history

ADDRESS = Address.of("a", "s")
SEEDS = 15


class Notes(BaseModel):
    count: int = 0


class Wild(Strategy):
    """Cuts anywhere, as a user's strategy may."""

    def __init__(self, dice):
        self.dice = dice

    def cut(self, history):
        pick = self.dice.choice
        until = self.dice.randint(-1, len(history.messages) + 1)
        return pick([None, Cut(until, pick([True, False]), pick([None, 5]), pick([True, True, False]))])


STRATEGIES = {
    "full": lambda dice: Full(),
    "window": lambda dice: Window(dice.randint(1, 12)),
    "tokens": lambda dice: TokenBudget(dice.choice([1, 50, 300, 1000])),
    "summary": lambda dice: Summary(messages=dice.choice([1, 6, 20, 1000]), tokens=dice.choice([None, 100, 800])),
    "state": lambda dice: StateMode(Notes, observation_chars=dice.choice([10, 8000])),
    "wild": Wild,
}


@tool
async def read(words: int) -> str:
    await asyncio.sleep(0)
    return "word " * words


@tool(approval=True, idempotent=True)
async def write(words: int) -> str:
    return "done " * words


class Strict(ScriptedModel):
    def __init__(self, life, window):
        super().__init__(life.reply, summary=life.summary, context_window=life.dice.choice([window, None]))
        self.life, self.window = life, window

    async def attempt(self, request, on_text=None):
        self.life.look_at(request)
        await asyncio.sleep(0)
        told, self.context_window = self.context_window, self.window  # It has one, even if it does not say so.
        try:
            return await super().attempt(request)
        finally:
            self.context_window = told


class Life:
    def __init__(self, strategy, seed):
        self.dice = dice = random.Random(f"{strategy} {seed}")
        self.is_stateful = strategy == "state"
        self.agent = Agent(
            "a",
            model=Strict(self, dice.choice([None, 400, 1200])),
            tools=[read, write],
            history=STRATEGIES[strategy](dice),
            hooks=[hook("tool.call.before", "llm.call.after")(self.rule)] * dice.randint(0, 1),
            limits=Limits(steps=12),
        )
        self.journal, self.faults, self.inputs, self.retried = [], [], {}, set()
        self.ledger, self.effects = Ledger(self.agent, ADDRESS, None), Effects(lambda: None)

    @property
    def state(self):
        return self.ledger.behavior.state

    def reply(self, request):
        dice = self.dice
        if (roll := dice.random()) < 0.2:
            return "Done." if roll < 0.16 else ModelError("Refused.")
        patch = {"state_patch": {"count": dice.choice([1, 2, 3, 4, "many"])}} if self.is_stateful else {}
        count = dice.choice([1] * 9 + [2] if self.is_stateful else [1, 2, 4])
        names = dice.choices(["read", "write", "missing"], [10, 2, 1], k=count)
        return [call(name, words=dice.choice([1, 10, 60, 500]), **patch) for name in names]

    def summary(self, request):
        return self.dice.choice(["So far.", "So far.", "So far.", "long " * 200, "", ModelError("Refused.")])

    async def rule(self, event):
        if self.dice.random() < 0.08:
            self.dice.choice([event.veto, event.ask if event.type.startswith("tool") else event.retry])("Hm.")

    def look_at(self, request):
        try:
            check_history(request.messages)
        except ModelError as error:
            self.faults.append(str(error))
        turn, shown = self.state.turn, " ".join(each.text for each in request.messages)
        for run_id in () if request.summarises else (turn.id, *turn.steered_by):
            if self.inputs[run_id] not in shown:
                self.faults.append(f"{run_id} is lost")

    def step(self, *decided):
        draft = Draft(self.ledger)
        for decisions in (*decided, *self.effects.collect()):
            draft.add(decisions)
        for _ in range(100):
            if not draft.add(self.ledger.behavior.advance(draft.now)):
                break
        else:
            raise AssertionError("It never comes to rest.")
        self.journal += draft.records
        for order in draft.orders:
            self.effects.carry_out(order)

    def send(self, kind, id, **body):
        self.step(self.ledger.behavior.receive(Mail(kind, id, body), 0))

    def submit(self, id, input, **more):
        self.inputs[ADDRESS.run_id(id)] = input
        self.send(TASK, id, input=input, **more)

    async def crash(self):
        await self.effects.abandon()
        before, self.ledger = self.state.messages, Ledger(self.agent, ADDRESS, None)
        for record in self.journal:
            self.ledger.behavior.apply(Fact.of(record))
        assert self.state.messages == before
        self.step(self.ledger.behavior.recover())

    async def disturb(self, number):
        dice, turn = self.dice, self.state.turn
        roll = dice.random()
        failed = [
            id for id, each in self.state.results.items() if each.status != "completed" and id not in self.retried
        ]
        if not turn and failed and roll < 0.6:
            self.retried.add(run_id := dice.choice(failed))
            self.submit(retry_id(run_id), self.inputs[run_id], retry_of=run_id)
        elif not turn or roll < 0.03:
            text = f"<task {number}>" + " and" * dice.choice([0, 0, 0, 50, 600])
            self.submit(f"t{number}", text, if_busy=dice.choice(["steer", "steer", "queue", "interrupt"]))
        elif roll < 0.04:
            self.send(CANCEL, given_id(turn.id))
        elif roll < 0.06:
            await self.crash()

    async def live(self):
        current_bus.set(None)
        for number in range(5000):
            if number < 200:
                await self.disturb(number)
            elif self.state.results.keys() == self.inputs.keys():
                break
            for asked in self.state.turn.questions()[:1] if self.state.turn else ():
                self.send(DECIDE, f"d{number}", request_id=asked.request_id, approved=self.dice.random() < 0.7)
            await asyncio.sleep(0)
            self.step()
        await self.effects.abandon()
        assert self.state.results.keys() == self.inputs.keys()
        self.faults += [each.error for each in self.state.results.values() if " raised " in (each.error or "")]
        return self


@pytest.mark.parametrize("strategy", STRATEGIES)
async def test_every_request_is_valid_and_holds_its_task_and_every_run_ends(strategy):
    seen = Counter()
    for seed in range(SEEDS):
        life = await Life(strategy, seed).live()
        assert (seed, life.faults) == (seed, [])
        seen.update(each.type for each in life.journal)
        seen.update(each.status for each in life.state.results.values())
    wanted = {"completed", "failed", "cancelled", "agent.step.steered", "approval.after", "tool.call.lost"}
    wanted |= {"history.cut"} if strategy != "full" else set()
    wanted |= {"history.summary.after", "history.summary.error"} if strategy in ("summary", "wild") else set()
    assert wanted - set(seen) == set()


async def test_a_cut_in_the_wrong_place_is_caught(monkeypatch):
    monkeypatch.setattr(Conversation, "boundary", lambda self, until: max(min(until, len(self.messages) - 1), 0))
    faults = [fault for seed in range(3) for fault in (await Life("wild", seed).live()).faults]
    assert any("not an open call" in each for each in faults)
