"""The shop, with a subscription that dies of one input."""

import os

from shop import note, shop  # noqa: F401

from trouper import subscribe


@subscribe("agent.run.before")
def watcher(event):
    if event.data["input"] == "fatal":
        os._exit(9)
    note(event.data["input"], "seen")
