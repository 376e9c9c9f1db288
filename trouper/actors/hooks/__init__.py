"""Hooks, which may change or veto a step, and plugins, which bundle them with tools."""
