"""Tools that run in processes of their own. The lock cannot be pickled, so they must be imported there."""

import os
import re
import subprocess
import threading
from pathlib import Path

from trouper import Agent, tool
from trouper.testing import ScriptedModel, call

LOCK = threading.Lock()


@tool(isolation="process")
def spin() -> None:
    """Starts a process, and then holds the interpreter for ever."""
    with LOCK:
        child = subprocess.Popen(["sleep", "600"])
        Path("effects").write_text(f"{os.getpid()}\n{child.pid}\n")
        re.match(r"(a+)+b", "a" * 100)


spinner = Agent("spinner", model=ScriptedModel(call("spin"), lambda request: request.messages[-1].text), tools=[spin])
