"""Plan mode: tools only read until a plan is approved, and then the model works through it."""

import math
import time
from collections.abc import Collection
from dataclasses import replace
from typing import Annotated

from pydantic import BaseModel, Field, StringConstraints

from trouper.actors.hooks.hook import HookEvent, hook
from trouper.actors.hooks.plugin import Plugin
from trouper.actors.plugins.todo import PLAN, Plan, key_of
from trouper.actors.tools.context import Context
from trouper.actors.tools.notebook import Pages
from trouper.actors.tools.signature import BadArguments
from trouper.actors.tools.tool import ToolSpec, tool
from trouper.errors import UsageError

_MOST_STEPS, _MOST_REMINDERS = 200, 2
_PLANNING = (
    "# Plan mode\n\nFor now you can only use tools that read. If the task calls for any change, look into it, and "
    "then call `propose_plan`. Your other tools come once the plan is accepted. If it calls for none, just answer."
)
_WORKING = (
    "# Your plan\n\nIt has been accepted. Work through it, and call `update_plan` as steps start and end. "
    "To depart from it, call `propose_plan` again."
)


class Proposed(BaseModel, frozen=True):
    title: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=2000)]
    minutes: float | None = Field(default=None, gt=0, le=10**6, description="How long you expect it to take you.")


async def propose_plan(
    ctx: Context, steps: Annotated[list[Proposed], Field(min_length=1, max_length=_MOST_STEPS)]
) -> str:
    """Propose the steps of the task, or revise them. A step that keeps its place and its title keeps its status."""
    page = ctx.page(PLAN)
    kept = {key_of(number, each.title) for number, each in enumerate(steps, 1)}
    for dropped in {each.key for each in Plan.of(page).steps} - kept:
        page.pop(dropped, None)
    page.update(steps=[each.model_dump() for each in steps], approved=True, updated=time.time())
    return f"The plan is accepted. Carry it out.\n{_announced(ctx)}"


@tool(read_only=True)
async def update_plan(
    ctx: Context, done: tuple[int, ...] = (), skipped: tuple[int, ...] = (), started: tuple[int, ...] = ()
) -> str:
    """Say, by their numbers, which steps of the plan are now done, which are not needed, and which you are starting."""
    page, now = ctx.page(PLAN), time.time()
    steps = {each.number: each for each in Plan.of(page).steps}
    if unknown := {*done, *skipped, *started} - steps.keys():
        raise UsageError(f"There is no step {min(unknown)}. The steps are numbered from 1 to {len(steps)}.")
    for step in (steps[each] for each in started if steps[each].status != "started"):
        page[step.key] = {"status": "started", "began": now}
    for step in (steps[each] for each in skipped):
        page[step.key] = {"status": "skipped"}
    finished = [steps[each] for each in set(done) if steps[each].status != "done"]
    for step in finished:  # Those that end together have shared the time.
        page[step.key] = {"status": "done", "took": max(now - (step.began or page["updated"]), 0) / len(finished)}
    page["updated"] = now
    return _announced(ctx)


def _announced(ctx: Context) -> str:
    plan = Plan.of(ctx.page(PLAN))
    summary = f"{plan.done} of {len(plan.steps)} steps done."
    if seconds := plan.seconds_left():
        summary += f" About {math.ceil(seconds / 60):,} min left."
    if ahead := min(plan.open, key=lambda each: each.status != "started", default=None):
        summary += f" {'Now' if ahead.status == 'started' else 'Next'}: {ahead.title}"
    ctx.progress(summary, done=plan.done, total=len(plan.steps))
    return summary


class PlanMode(Plugin):
    """With `approval=False` a plan is accepted as it is proposed."""

    def __init__(self, *, approval: bool = True) -> None:
        self._propose = tool(propose_plan, read_only=True, approval=approval)
        hooks = [
            hook("llm.call.before", name="plan_mode", guard=True)(_offer_reads).only(_is_planning),
            hook("tool.call.before", name="plan_mode", guard=True)(self._guard),
            hook("agent.run.after", name="plan_mode")(_remind).only(_has_open_steps),
        ]
        super().__init__("plan", tools=[self._propose, update_plan], hooks=hooks)

    def instruct(self, ctx: Context) -> str:
        plan = Plan.of(ctx.page(PLAN))
        if plan.is_approved:
            return f"{_WORKING}\n\n{plan}"
        return f"{_PLANNING}\n\nYour earlier plan no longer stands:\n{plan}" if plan.steps else _PLANNING

    def hidden(self, pages: Pages) -> Collection[str]:
        return () if "steps" in pages.get(PLAN, ()) else (update_plan.name,)

    async def _guard(self, event: HookEvent) -> None:
        page = event.ctx.page(PLAN)
        if event.tool and event.tool.name == self._propose.name:
            if page.get("approved"):  # Now, so that the calls that follow in this reply do not act on the revision.
                page["approved"] = False
            try:
                self._propose.signature.bind(event.arguments, None)
            except BadArguments as error:  # Nobody is to be asked about a plan that could not be accepted.
                event.veto(f"The plan is not valid: {error}")
        elif event.tool and not (event.tool.read_only or page.get("approved")):
            event.veto(f"{event.tool.name} may change things, and no plan is accepted yet. Call `propose_plan` first.")


def _is_planning(pages: Pages) -> bool:
    return not pages.get(PLAN, {}).get("approved")


async def _offer_reads(event: HookEvent) -> None:
    """Not left to `hidden`, which knows neither what a remote toolset holds nor which tools only read."""
    tools = [each for each in event.request.tools if not isinstance(each, ToolSpec) or each.read_only]
    event.request = replace(event.request, tools=tools)


def _has_open_steps(pages: Pages) -> bool:
    return not _is_planning(pages) and bool(Plan.of(pages[PLAN]).open)


async def _remind(event: HookEvent) -> None:
    page = event.ctx.page(PLAN)
    if event.may_retry and page.get("reminders", 0) < _MOST_REMINDERS:
        page["reminders"] = page.get("reminders", 0) + 1
        numbers = ", ".join(str(each.number) for each in Plan.of(page).open)
        event.retry(f"These steps of your plan are open: {numbers}. Do them or skip them, and call `update_plan`.")
