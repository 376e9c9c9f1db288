"""Guardrails, for `Agent(hooks=[...])`."""

from trouper.actors.plugins.guardrails import block, detect_injection, redact

__all__ = ["block", "detect_injection", "redact"]
