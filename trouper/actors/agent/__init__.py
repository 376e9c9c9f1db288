"""The agent actor: one session's runs, as a state machine.

`facts` says what can happen, `state` folds it, and `session` (with `calls`) decides what happens next.
Nothing here is replayed code, so new code can resume old runs.
"""
