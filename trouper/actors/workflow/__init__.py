"""Workflows: plain async functions, replayed against the steps that they have recorded."""
