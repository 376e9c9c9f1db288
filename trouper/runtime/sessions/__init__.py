"""Sessions from outside. All of it works on the journal, with no worker and none of the agent's code."""
