"""Strategies for what a model is shown of a conversation."""
