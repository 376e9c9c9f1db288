"""The test apps, in a process that dies at one journal write: CRASH is `before:N` or `after:N`."""

import itertools
import os
import signal

from shop import front, shop, till  # noqa: F401
from steered import far, steered  # noqa: F401
from team import clerk, company, department  # noqa: F401

from trouper.bus.journal import Journal

when, number = os.environ["CRASH"].split(":")
writes = itertools.count(1)
append = Journal.append


async def fatal_append(*arguments, **options):
    is_fatal = next(writes) == int(number)
    if is_fatal and when == "before":
        os.kill(os.getpid(), signal.SIGKILL)
    committed = await append(*arguments, **options)
    if is_fatal:
        os.kill(os.getpid(), signal.SIGKILL)
    return committed


Journal.append = fatal_append
