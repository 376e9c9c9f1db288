"""State mode, after SKILL.state (Badhe, Tiwari and Chung): a typed state takes the transcript's place."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic import PydanticUserError
from pydantic_core import from_json, to_json

from trouper.actors.history.recall import recall, retold
from trouper.actors.history.strategies import counted
from trouper.actors.history.strategy import Cut, History, Rejected, Strategy
from trouper.actors.tools.context import Context
from trouper.actors.tools.tool import tool
from trouper.errors import UsageError, explain
from trouper.providers.messages import Reply, Request, ToolMessage, ToolSchema, UserMessage, is_request
from trouper.values import adapter, typed

PATCH = "state_patch"
_PARAMETER = {"type": "object", "additionalProperties": True, "description": "A JSON Merge Patch for the state."}
_RULES = f"""\
You do not see earlier steps: only the task, your state, and your latest action with its observation. \
In each step call exactly one tool, and put what you must remember in its `{PATCH}`, a JSON Merge Patch (RFC 7396): \
name only what changes; objects are merged, null removes a key, and a list is replaced whole. \
The patch is applied before the tool runs, so record what you have observed, not what you expect. \
When the task is done, answer without a call. Only the state lasts to the next task. \
It may take {{}} characters, and has this schema:
"""


@tool(read_only=True)
async def update_state() -> str:
    """Change the state, and do nothing else."""
    return "The state is saved."


class StateMode(Strategy):
    """Each prompt holds the instructions, the task, a state of the type `state`, and the latest observation."""

    tools = (update_state, recall)

    def __init__(self, state: Any, *, state_chars: int = 8000, observation_chars: int = 8000) -> None:
        self.state = state
        self.state_chars = counted(state_chars, "StateMode(state_chars=...)")
        self.observation_chars = counted(observation_chars, "StateMode(observation_chars=...)")
        try:
            typed(state, {})
            self._rules = _RULES.format(state_chars) + _text(adapter(state).json_schema())
        except (PydanticUserError, TypeError, ValueError) as error:
            raise UsageError(f"StateMode takes a model whose fields all have defaults. {explain(error)}") from None

    def cut(self, history: History) -> Cut | None:
        return Cut(_latest_action(history))

    def prompt(self, request: Request, history: History, ctx: Context) -> Request:
        """One message from the user, so that no provider's rules on calls and signatures come into it."""
        asked = [
            each for each in history.messages[history.task :] if isinstance(each, UserMessage) and is_request(each)
        ]
        most = min(self.observation_chars, history.window or self.observation_chars) >> history.overflows
        parts = [
            *(f"<task>\n{each.text}\n</task>" for each in asked),
            f"<state>\n{_text(self._dump(ctx.state))}\n</state>",
        ]
        for each in history.messages[_latest_action(history) :]:
            if isinstance(each, ToolMessage):
                parts.append(f"<observation>\n{_capped(each.text, most)}\n</observation>")
            elif not isinstance(each, UserMessage):
                parts.append(f"<action>\n{_capped(retold(each), most)}\n</action>")
            elif each.is_feedback:
                parts.append(f"<problem>\n{each.text}\n</problem>")
        return replace(
            request,
            messages=[UserMessage("\n\n".join(parts), [file for each in asked for file in each.attachments])],
            tools=[*map(_with_patch, request.tools)],
            instructions=f"{request.instructions}\n\n{self._rules}".lstrip(),
        )

    def read(self, reply: Reply, ctx: Context) -> Reply:
        if not reply.tool_calls:
            return reply
        call, *others = reply.tool_calls
        if others:
            raise Rejected(f"Nothing was done: a step takes one call, and you made {len(reply.tool_calls)}.")
        if isinstance(call.arguments, str):
            raise Rejected(f"Nothing was done: the arguments are not a JSON object: {call.arguments:.300}")
        arguments = dict(call.arguments)
        if (patch := arguments.pop(PATCH, None)) not in (None, {}, ""):
            try:
                ctx.state = self._patched(self._dump(ctx.state), patch)
            except Exception as error:  # noqa: BLE001 - Validators are the user's code.
                why = str(error) if isinstance(error, Rejected) else explain(error)
                raise Rejected(f"Nothing was done: the patch {_text(patch):.500} is refused. {why:.1000}") from None
        return replace(reply, tool_calls=[call.model_copy(update={"arguments": arguments})])

    def _patched(self, before: Any, patch: Any) -> Any:
        if isinstance(patch, str):  # Some models quote a nested object.
            with suppress(ValueError):
                patch = from_json(patch)
        if not isinstance(patch, dict):
            raise Rejected("It must be a JSON object.")
        after = self._dump(state := typed(self.state, merge_patch(before, patch)))
        if lost := next(_dropped(patch, after), None):  # The model would take it for remembered.
            raise Rejected(f"The state has no field {lost}.")
        if (size := len(_text(after))) > max(self.state_chars, len(_text(before))):  # A tool may have overfilled it.
            raise Rejected(f"The state would take {size} characters, and may take {self.state_chars}. Drop something.")
        return state

    def _dump(self, state: Any) -> Any:
        return adapter(self.state).dump_python(state, mode="json", by_alias=True, round_trip=True)


def merge_patch(target: Any, patch: Any) -> Any:
    """RFC 7396."""
    if not isinstance(patch, dict):
        return patch
    base = target if isinstance(target, dict) else {}
    merged = base | {key: merge_patch(base.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in merged.items() if key not in patch or value is not None}


def _dropped(given: Any, kept: Any, path: str = "") -> Iterator[str]:
    """The keys that validation has ignored."""
    if isinstance(given, dict) and isinstance(kept, dict):
        for key, value in given.items():
            if value is not None:
                yield from _dropped(value, kept[key], f"{path}{key}.") if key in kept else [f"`{path}{key}`"]
    elif isinstance(given, list) and isinstance(kept, list):
        for one, other in zip(given, kept, strict=False):
            yield from _dropped(one, other, path)


def _latest_action(history: History) -> int:
    """Or the task's place, before the first."""
    places = range(len(history.messages) - 1, history.task, -1)
    return next((at for at in places if getattr(history.messages[at], "tool_calls", None)), history.task)


def _with_patch(spec: ToolSchema) -> ToolSchema:
    properties, required = spec.parameters.get("properties", {}), spec.parameters.get("required", [])
    if PATCH in properties:
        raise UsageError(f"State mode needs the parameter `{PATCH}` for itself. Rename that of {spec.name!r}.")
    added = {"properties": {PATCH: _PARAMETER, **properties}, "required": [PATCH, *required]}
    return spec.model_copy(update={"parameters": spec.parameters | added})


def _capped(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}\n[Cut after {most} characters. `recall` has the rest.]"


def _text(value: object) -> str:
    return to_json(value).decode()
