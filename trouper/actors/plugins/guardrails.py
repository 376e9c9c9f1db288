"""Guardrails: guards that block or redact text on its way in, out of a tool, or out of the model.

They use `regex` for two things that `re` lacks: it lets other threads run while it searches, and it can time out.
"""

import json
import re
import time
import unicodedata
from base64 import b64decode
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeAlias

import regex

from trouper.actors.hooks.hook import Hook, HookEvent, hook
from trouper.actors.plugins.injection import SIGNS
from trouper.actors.plugins.personal import SHAPES, Shape
from trouper.errors import UsageError
from trouper.providers.messages import Attachment, Reply

Where: TypeAlias = Literal["input", "tools", "output"]
Pattern: TypeAlias = str | re.Pattern[str]
Edit: TypeAlias = Callable[[str], str]

_POINTS = {
    "input": ("agent.run.before",),
    "tools": ("tool.call.after", "tool.call.error"),
    "output": ("llm.call.after", "tool.call.after"),  # The result of a final tool is the run's output.
}
_SECONDS = 120
_PIECE = 20_000
_MEDIA = ("image/", "audio/", "video/", "application/pdf")
_QUOTED = regex.compile(r'(?<!\\)"(?:[^"\\\n]++|\\.)*+"?')
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u2060\ufeff]")


class _Blocked(Exception):
    pass


def block(*patterns: Pattern, on: Where | Iterable[Where] = ("input", "output"), reason: str = "") -> Hook:
    """Refuse what matches any of these regular expressions. Case is ignored, unless one comes compiled."""
    if not patterns:
        raise UsageError('Name what to block, as in block(r"project\\s+falcon").')
    compiled = [_compiled(each, re.IGNORECASE) for each in patterns]
    return _guard("block", on, partial(_refuse, compiled), reason or "A guardrail has blocked the {}.")


def detect_injection(*patterns: Pattern, on: Where | Iterable[Where] = ("input", "tools"), reason: str = "") -> Hook:
    """A heuristic: refuse common English wordings of prompt injection, and `patterns`. It is no security boundary."""
    compiled = [*SIGNS, *(_compiled(each, re.IGNORECASE) for each in patterns)]
    return _guard("detect_injection", on, partial(_refuse, compiled), reason or "The {} looks like a prompt injection.")


def redact(
    *kinds: str,
    patterns: Mapping[str, Pattern] | None = None,
    on: Where | Iterable[Where] = ("input", "tools", "output"),
) -> Hook:
    """Put a label such as [EMAIL] in the place of personal data.

    Args:
        kinds: of "email", "phone", "card", "iban", "ssn" and "ip". By default, all.
        patterns: regular expressions of your own, by label. They apply besides the kinds.
    """
    if unknown := [each for each in kinds if not (isinstance(each, str) and each in SHAPES)]:
        raise UsageError(
            f"{unknown[0]!r} is not one of {', '.join(SHAPES)}. Give each as an argument, and your own as `patterns`."
        )
    if not isinstance(patterns or {}, Mapping):
        raise UsageError('`patterns` go by their labels, as in patterns={"badge": r"B-\\d{6}"}.')
    own = [(f"[{label.upper()}]", Shape(_compiled(each))) for label, each in (patterns or {}).items()]
    known = [(f"[{kind.upper()}]", each) for kind in SHAPES if kind in (kinds or SHAPES) for each in SHAPES[kind]]
    return _guard("redact", on, partial(_redacted, own, known), "")


def _compiled(pattern: Pattern, flags: int = 0) -> "regex.Pattern[str]":
    text, flags = (pattern.pattern, pattern.flags) if isinstance(pattern, re.Pattern) else (pattern, flags)
    try:
        made = regex.compile(text, sum(getattr(regex, name) for name in "AIMSX" if flags & getattr(re, name)))
        if made.fullmatch(""):
            raise UsageError(f"The pattern {text!r} matches even where there is no text. Use + in place of *.")
    except (regex.error, TypeError) as error:
        raise UsageError(f"{text!r:.80} is not a regular expression: {error}.") from None
    return made


def _search(pattern: "regex.Pattern[str]", text: str, start: int, deadline: float) -> "regex.Match[str] | None":
    return pattern.search(text, start, concurrent=True, timeout=max(deadline - time.monotonic(), 0))


def _refuse(patterns: Sequence["regex.Pattern[str]"], deadline: float, text: str) -> str:
    pieces = () if text.isascii() else (text[at : at + _PIECE] for at in range(0, len(text), _PIECE))
    as_read = "".join(_INVISIBLE.sub("", unicodedata.normalize("NFKC", each)) for each in pieces) or text
    if any(_search(each, spelling, 0, deadline) for spelling in {text, as_read} for each in patterns):
        raise _Blocked
    return text


def _redacted(own: list[tuple[str, Shape]], known: list[tuple[str, Shape]], deadline: float, text: str) -> str:
    for label, shape in own if len(text) < len("a@b.co") else (*own, *known):
        if shape.mark not in text:
            continue
        pieces: list[str] = []
        done = at = 0
        while at < len(text) and (found := _search(shape.pattern, text, at, deadline)):
            at = found.start() + 1  # A real one may begin inside a false one.
            if shape.is_real(found[0]):
                pieces += text[done : found.start()], label
                done = at = found.end()
        text = "".join([*pieces, text[done:]])
    return text


def _guard(name: str, on: Where | Iterable[Where], change: Callable[[float, str], str], reason: str) -> Hook:
    wanted = [on] if isinstance(on, str) else list(on)
    if not wanted or not set(wanted) <= _POINTS.keys():
        raise UsageError(f'A guardrail is `on` "input", "tools" or "output", or a list of them, and not {on!r}.')

    def guard(event: HookEvent) -> None:
        if event.tool and "tools" not in wanted and not event.tool.final:
            return
        edit = partial(change, time.monotonic() + _SECONDS)
        try:
            event.attachments = [_in_attachment(each, edit) for each in event.attachments]
            event.value = _in_reply(event.value, edit) if isinstance(event.value, Reply) else _in(event.value, edit)
        except _Blocked:  # The reason names no pattern, since a pattern may be the very text.
            told = reason.replace("{}", "tool's result" if event.tool else "output" if event.reply else "input")
            if event.type == "tool.call.error":
                event.error = told
            else:
                event.veto(told)

    points = (point for each in wanted for point in _POINTS[each])
    return hook(*points, name=name, guard=True, timeout=_SECONDS)(guard)


def _in(value: Any, edit: Edit) -> Any:
    """JSON, with all its text edited: keys and whole numbers too."""
    if isinstance(value, str):
        # In JSON that is still text, an escape such as \n would hide where a word begins.
        return edit(_QUOTED.sub(lambda found: _in_quoted(found[0], edit), value) if "\\" in value else value)
    if isinstance(value, list | tuple):
        return [_in(each, edit) for each in value]
    if isinstance(value, dict):
        edited: dict[str, Any] = {}
        for key, each in value.items():
            new = _in(key, edit)
            edited[f"{new} {len(edited) + 1}" if new in edited else new] = _in(each, edit)
        return edited
    if type(value) is int and (text := edit(str(value))) != str(value):
        return text
    return value


def _in_quoted(quoted: str, edit: Edit) -> str:
    with suppress(json.JSONDecodeError):
        if "\\" in quoted and (new := _in(old := json.loads(quoted), edit)) != old:
            return json.dumps(new)
    return quoted


def _in_reply(reply: Reply, edit: Edit) -> Reply:
    calls = [each.model_copy(update={"arguments": _in(each.arguments, edit)}) for each in reply.tool_calls]
    # Some providers keep words of the model's in the echo. A signature has no spaces.
    is_echo_clean = _in(reply.echo, lambda text: edit(text) if " " in text else text) == reply.echo
    return replace(
        reply,
        echo=reply.echo if is_echo_clean else None,
        text=_in(reply.text, edit),
        thinking=_in(reply.thinking, edit),  # If this changes, the chain drops the echo.
        tool_calls=reply.tool_calls if calls == list(reply.tool_calls) else calls,
    )


def _in_attachment(attachment: Attachment, edit: Edit) -> Attachment:
    attachment = attachment.model_copy(update={"name": _in(attachment.name, edit)})
    kind = attachment.media_type
    if attachment.data is None or (kind.startswith(_MEDIA) and kind != "image/svg+xml"):
        return attachment
    try:
        old = b64decode(attachment.data).decode()
    except UnicodeError:
        if kind.startswith("text/"):
            raise UsageError("A text attachment is not in UTF-8, so it cannot be screened. Save it as that.") from None
        return attachment
    if (new := _in(old, edit)) == old:
        return attachment
    return Attachment.from_bytes(new.encode(), kind, attachment.name)
