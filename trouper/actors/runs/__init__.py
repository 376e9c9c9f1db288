"""Runs: what agents, workflows and supervisors have in common.

`task` is what goes in and `result` what comes out. `state` folds the `facts` of a run's life, and `runner` decides
when a run is accepted, started, held, stopped and ended. What happens in between is up to each kind of actor.
"""
