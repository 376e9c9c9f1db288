"""The Google Gemini protocol."""

import re
from typing import ClassVar
from urllib.parse import quote

from trouper.providers.messages import Attachment, Finish, Message, Request, ToolMessage, Usage, UserMessage
from trouper.providers.options import Effort, Options
from trouper.providers.protocols import attachments, efforts, history, schemas
from trouper.providers.protocols.reader import BaseReader, Kind, counted
from trouper.providers.protocols.wire import Json, Target, given, no_headers

_BEFORE_3 = re.compile(r"gemini-[12]|gemma-[123]")
_MODES = {"auto": "AUTO", "none": "NONE"}
_LEVELS: dict[str, tuple[Effort, ...]] = {
    r"gemini-3-pro": ("low", "high"),
    r"gemini-3(\.[1-6])?-flash": ("minimal", *efforts.GRADED),
    r"gemma": ("minimal", "high"),
}
_FILTERS = ("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "MODEL_ARMOR")
_IMAGE_FILTERS = ("IMAGE_SAFETY", "IMAGE_PROHIBITED_CONTENT", "IMAGE_RECITATION")

headers = no_headers


def enforces_output(target: Target, request: Request) -> bool:
    return _schema(target, request) is not None


def _schema(target: Target, request: Request) -> Json | None:
    if "gemma" in target.model or (request.tools and _BEFORE_3.search(target.model)):
        return None
    return schemas.adapt(request.output, schemas.GEMINI)


def write(target: Target, request: Request) -> tuple[str, Json]:
    options, schema = request.options, _schema(target, request)
    turns = history.merge((m.role, _parts(target, m)) for m in history.led_by_user(history.tidy(request.messages)))
    tools = [given(name=t.name, description=t.description, parametersJsonSchema=t.parameters) for t in request.tools]
    config = given(
        temperature=options.temperature,
        maxOutputTokens=options.max_tokens,
        stopSequences=[each for each in options.stop or () if each][:5],
        thinkingConfig=_thinking(target.model, options),
        responseMimeType=schema and "application/json",
        responseJsonSchema=schema,
    )
    model = target.model if target.model.startswith(("models/", "tunedModels/")) else f"models/{target.model}"
    return f"/{quote(model)}:{'streamGenerateContent?alt=sse' if target.stream else 'generateContent'}", given(
        # Results are a user's turn too, but one of their own.
        contents=[{"role": "model" if role == "assistant" else "user", "parts": parts} for role, parts in turns],
        systemInstruction={"parts": [_text(request.instructions)]} if history.has_text(request.instructions) else None,
        tools=tools and [{"functionDeclarations": tools}],
        toolConfig=_choice(options.tool_choice) if tools and options.tool_choice else None,
        generationConfig=config,
    )


def _choice(choice: str) -> Json:
    named = None if choice in (*_MODES, "required") else [choice]
    return {"functionCallingConfig": given(mode=_MODES.get(choice, "ANY"), allowedFunctionNames=named)}


def _thinking(model: str, options: Options) -> Json | None:
    if (effort := options.reasoning_effort) is None:
        return None
    if "gemini-2.5" in model:
        budget = efforts.budget(effort, options.max_tokens)
        if "pro" in model:  # It cannot stop thinking.
            budget = max(budget, 128)
        elif "lite" in model and budget < 512:
            budget = 0
        return {"thinkingBudget": budget, "includeThoughts": budget > 0}
    if _BEFORE_3.search(model):
        return None
    known = next((levels for names, levels in _LEVELS.items() if re.search(names, model)), efforts.GRADED)
    return {"thinkingLevel": efforts.nearest(effort, known).upper(), "includeThoughts": True}


def _parts(target: Target, message: Message) -> list[Json]:
    if isinstance(message, ToolMessage):
        response = {"error" if message.is_error else "output": message.text}
        return [{"functionResponse": {"id": message.call_id, "name": message.name, "response": response}}]
    if isinstance(message, UserMessage):
        return attachments.content(message, _text, _file)
    parts = [part for each in history.parts(message, target.tag) if (part := _said(each))]
    first_call = next((part for part in parts if "functionCall" in part), None)
    if first_call and not _BEFORE_3.search(target.model):
        first_call.setdefault("thoughtSignature", "skip_thought_signature_validator")
    return parts


def _said(part: history.Part) -> Json | None:
    if call := part.call:
        return {"functionCall": {"id": call.id, "name": call.name, "args": call.arguments}, **part.extra}
    if part.kind == "opaque":
        return part.extra
    if part.kind == "thinking":
        return {"text": part.text, "thought": True, **part.extra} if part.extra else None
    return {"text": part.text, **part.extra} if part.extra or history.has_text(part.text) else None


def _text(text: str) -> Json:
    return {"text": text}


def _file(file: Attachment) -> Json | None:
    kind = file.media_type
    if file.url:
        return {"fileData": given(fileUri=file.url, mimeType=None if kind.endswith("*") else kind)}
    if attachments.is_image(file) or kind == attachments.PDF or kind.startswith(("audio/", "video/")):
        return {"inlineData": {"mimeType": kind, "data": file.data}}
    return None


class Reader(BaseReader):
    """Each event is a response that holds the next parts."""

    FINISHES: ClassVar[dict[str | None, Finish]] = {
        "STOP": "stop",
        "MAX_TOKENS": "length",
        **dict.fromkeys((*_FILTERS, *_IMAGE_FILTERS), "content_filter"),
    }

    def read_event(self, name: str, event: Json) -> None:
        self.read_body(event)

    def read_body(self, body: Json) -> None:
        if "promptTokenCount" in (used := body.get("usageMetadata") or {}):
            self.used = used
        if (body.get("promptFeedback") or {}).get("blockReason"):
            self.finish = "SAFETY"
        for candidate in [each for each in body.get("candidates") or () if not each.get("index")][:1]:
            for part in (candidate.get("content") or {}).get("parts") or ():
                self._add(part)
            self.finish = candidate.get("finishReason") or self.finish

    def is_complete(self) -> bool:
        return self.finish is not None

    def _add(self, part: Json) -> None:
        signature = part.get("thoughtSignature")
        extra = {"thoughtSignature": signature} if signature else {}
        if call := part.get("functionCall"):
            self.open_call(None, call.get("id"), call["name"], call.get("args")).extra = extra
        elif "text" in part:
            kind: Kind = "thinking" if part.get("thought") else "text"
            # A signature goes back on the very part that bore it, so only unsigned parts are joined.
            if extra or (part["text"] and self.blocks and self.blocks[-1].extra):
                self.open(kind, extra=extra)
            if part["text"]:
                self.add(kind, None, part["text"])
        elif extra or part.keys() & {"executableCode", "codeExecutionResult"}:
            self.open("opaque", extra=part)

    def usage(self) -> Usage:
        used, thoughts = self.used, self.used.get("thoughtsTokenCount") or 0
        return counted(
            input_tokens=used.get("promptTokenCount"),
            output_tokens=(used.get("candidatesTokenCount") or 0) + thoughts,
            cached_tokens=used.get("cachedContentTokenCount"),
            reasoning_tokens=thoughts,
        )

    def billed(self, usage: Usage) -> Usage | None:
        """What Google's own tools fetched is charged as input."""
        fetched = int(self.used.get("toolUsePromptTokenCount") or 0)
        return usage.model_copy(update={"input_tokens": usage.input_tokens + fetched}) if fetched else None
