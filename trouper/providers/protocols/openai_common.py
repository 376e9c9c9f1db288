"""What OpenAI's two protocols share: its models' limits, its form of output and its counts."""

import re

from trouper.providers.messages import Request, Usage
from trouper.providers.options import Effort, Options
from trouper.providers.protocols import efforts, schemas
from trouper.providers.protocols.reader import counted
from trouper.providers.protocols.wire import Json, Target

_REASONS = re.compile(r"o\d(-|$)|gpt-(?!5-chat)[5-9]|codex-")
_NEVER_REASONS = re.compile(r"(ft:)?(gpt-[34]|gpt-5-chat|chatgpt-)")
_REASONS_IF_ASKED = re.compile(r"gpt-5\.[1-4](?!.*(codex|pro|chat))")
_FIXED_TEMPERATURE = re.compile(r"kimi-k(2\.[5-9]|[3-9])")
_BEFORE_SCHEMAS = re.compile(r"gpt-3|gpt-4(-|$)|gpt-4o-2024-05|chatgpt-|o1-(mini|preview)")
_LEVELS: dict[str, tuple[Effort, ...]] = {
    r"o\d|codex-|gpt-5(\.1)?-codex": efforts.GRADED,
    r"gpt-5-pro": ("high",),
    r"gpt-5-|gpt-5$": ("minimal", *efforts.GRADED),
    r"gpt-.*-chat": ("medium",),
    r"gpt-.*-pro": ("medium", "high", "xhigh"),
    r"gpt-5\.1": ("none", *efforts.GRADED),
    r"gpt-.*-(codex|astra)|gpt-6\.\d-sol": (*efforts.GRADED, "xhigh"),
    r"gpt-\d": ("none", *efforts.GRADED, "xhigh"),
    r"(.*/)?gpt-oss|(google/)?gemini-[3-9]": efforts.GRADED,
    r"glm-5\.[3-9]": ("low", "high"),
}


def reasons(target: Target) -> bool:
    return bool(_REASONS.match(target.model))


def is_home(target: Target) -> bool:
    return target.host.endswith(("api.openai.com", ".openai.azure.com"))


def is_openai(target: Target) -> bool:
    """At home, or behind a gateway."""
    return is_home(target) or reasons(target) or bool(_NEVER_REASONS.match(target.model))


def effort(target: Target, options: Options) -> Effort | None:
    if options.reasoning_effort is None or _NEVER_REASONS.match(target.model):
        return None
    known = (levels for names, levels in _LEVELS.items() if re.match(names, target.model))
    return efforts.nearest(options.reasoning_effort, next(known, target.dialect.efforts))


def temperature(target: Target, options: Options) -> float | None:
    """OpenAI's models refuse one while they reason, and Kimi's newer ones always."""
    if _FIXED_TEMPERATURE.match(target.model):
        return None
    if options.temperature is None or not reasons(target):
        return options.temperature
    level = effort(target, options)
    return options.temperature if level == "none" or (not level and _REASONS_IF_ASKED.match(target.model)) else None


def output_format(target: Target, request: Request) -> Json | None:
    if request.output is None or _BEFORE_SCHEMAS.match(target.model):
        return None
    dialect = target.dialect
    # Most servers enforce a format with a grammar, which leaves the model no way to call a tool.
    mode = dialect.output or ("schema" if is_openai(target) else "schema-without-tools")
    if mode == "none" or (request.tools and mode != "schema"):
        return None
    if mode == "json" or (dialect.schema_models and not dialect.schema_models.search(target.model)):
        return {"type": "json_object"} if "json" in request.instructions.lower() else None  # Else it is refused.
    schema = schemas.adapt(request.output, schemas.OPENAI)
    return schema and {"type": "json_schema", "name": "output", "schema": schema, "strict": True}


def enforces_output(target: Target, request: Request) -> bool:
    return "schema" in (output_format(target, request) or ())


def usage(target: Target, used: Json, input: str, output: str) -> Usage:
    """The protocols differ only in what they call the `input` and the `output`."""
    details = used.get(f"{input}_details") or {}
    usage = counted(
        input_tokens=used.get(input),
        output_tokens=used.get(output),
        cached_tokens=details.get("cached_tokens") or used.get("cached_tokens"),
        cache_write_tokens=details.get("cache_write_tokens"),
        reasoning_tokens=(used.get(f"{output}_details") or {}).get("reasoning_tokens"),
    )
    if not target.dialect.reports_cost or used.get("cost") is None:
        return usage
    # With the user's own key at the upstream provider, OpenRouter's cost is only its fee.
    upstream = used.get("is_byok") and (used.get("cost_details") or {}).get("upstream_inference_cost")
    return usage.model_copy(update={"cost": float(used["cost"]) + float(upstream or 0)})


def billed(used: Json, usage: Usage) -> Usage | None:
    """Some servers count reasoning only in the total."""
    hidden = int(used.get("total_tokens") or 0) - usage.total_tokens
    if hidden <= 0 or not usage.input_tokens:
        return None
    return usage.model_copy(update={"output_tokens": usage.output_tokens + hidden, "reasoning_tokens": hidden})
