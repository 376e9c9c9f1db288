"""The built-in strategies."""

from trouper.actors.history.strategy import Strategy

DEFAULT = Strategy()
