"""What a model is shown of a conversation: strategies for `Agent(history=...)`, and the parts to write one with."""

from trouper.actors.history.recall import recall
from trouper.actors.history.state_mode import StateMode
from trouper.actors.history.strategies import Full, Summary, TokenBudget, Window
from trouper.actors.history.strategy import Cut, History, Rejected, Strategy

__all__ = ["Cut", "Full", "History", "Rejected", "StateMode", "Strategy", "Summary", "TokenBudget", "Window", "recall"]
