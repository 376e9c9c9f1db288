"""For testing agents with no key and no network."""

from trouper.testing.scripted import ScriptedModel, call

__all__ = ["ScriptedModel", "call"]
