"""Budgets and rate limits. Each is an account, an actor that calls reserve from before they are made."""
