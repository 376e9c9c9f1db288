"""One module for each wire protocol. They turn requests into JSON and JSON into replies, and do no I/O."""

from importlib import import_module
from typing import Literal, TypeAlias, cast

from trouper.providers.protocols.wire import Wire

ProtocolName: TypeAlias = Literal[
    "openai-chat", "openai-responses", "anthropic", "gemini", "bedrock-converse", "cohere"
]


def wire_of(protocol: ProtocolName) -> Wire:
    return cast(Wire, import_module(f"{__name__}.{protocol.replace('-', '_')}"))
