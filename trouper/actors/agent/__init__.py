"""The agent actor: one session's runs, as a state machine.

`runs` has what any run does. Here `facts` says what more can happen, `state` folds it, and `session` (with `calls`)
decides what happens next. Nothing here is replayed code, so new code can resume old runs.
"""
