"""The hooks before a reply's tool calls. What they decide is journaled before any call starts, and then stands."""

from collections.abc import Generator
from functools import partial

from trouper.actors.agent import facts
from trouper.actors.agent.scene import Errand, Scene
from trouper.actors.agent.turn import OpenCall, Phase, Turn
from trouper.actors.hooks.chain import Ruling
from trouper.actors.hooks.facts import HooksCalled, HooksReturned
from trouper.actors.kernel.behavior import Decision, Decisions, Report, Start

POINT = "tool.call.before"


def screen(scene: Scene, turn: Turn) -> Generator[Decision, None, bool]:
    """True if the calls must wait for them."""
    tools = scene.offered()
    due = [
        each
        for each in turn.calls_in(Phase.DUE)
        if not each.is_screened and isinstance(each.arguments, dict) and each.call.name in tools
        if scene.hooks(POINT, each.call.name)
    ]
    if due:
        yield HooksCalled(run_id=turn.id, point=POINT)
        yield Start(f"hooks {turn.consultations} of {turn.id}", partial(_consult, scene, turn, due))
    return bool(due)


async def _consult(scene: Scene, turn: Turn, due: list[OpenCall], _: Report) -> Decisions:
    errand, tools = scene.errand(turn.id, turn.start), scene.tools()
    rulings = [await errand.consult(POINT, each.arguments, tools[each.call.name][0]) for each in due]
    return _on_rulings(turn, errand, due, rulings)


def _on_rulings(turn: Turn, errand: Errand, due: list[OpenCall], rulings: list[Ruling]) -> Decisions:
    if turn.consulting != POINT:  # The run was stopped in the meantime.
        return
    problem = yield from errand.report()
    yield HooksReturned(run_id=turn.id, point=POINT)
    for each, ruling in zip(due, rulings, strict=True):
        id, name = each.call.id, each.call.name
        if each.phase is not Phase.DUE:
            continue
        if problem or ruling.action == "veto":
            yield facts.ToolFailed(run_id=turn.id, id=id, tool=name, error=problem or ruling.reason)
        elif ruling.action == "answer":
            yield facts.ToolReturned(run_id=turn.id, id=id, tool=name, result=ruling.value, final=False)
        else:
            arguments = None if ruling.value == each.arguments else ruling.value
            why = ruling.reason if ruling.action == "ask" else None
            yield facts.ToolScreened(run_id=turn.id, id=id, tool=name, arguments=arguments, ask=why)
