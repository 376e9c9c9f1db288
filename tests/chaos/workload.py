"""The seeded work, and the users who send it. They note what the broker has acknowledged, for the checker."""

import asyncio
import json
import logging
from dataclasses import dataclass
from typing import NamedTuple

from trouper import BrokerError

log = logging.getLogger("chaos")
USERS = 60
TOOLS = {"clerk": ["charge", "fetch"], "front": ["charge", "fetch", "till_charge", "till_charge", "till_fetch"]}


@dataclass
class Add:
    pass


class Job(NamedTuple):
    """One user's visit: a solo run or a session's turns, and then some messages to an actor."""

    key: str
    agent: str
    in_session: bool
    turns: list[list[str]]
    messages: int


def plan(chance, runs):
    jobs = []
    while runs:
        agent, in_session = chance.choice(list(TOOLS)), chance.random() < 0.3
        count = min(chance.randint(2, 6) if in_session else 1, runs)
        turns = [chance.choices(TOOLS[agent], k=chance.randint(1, 2)) for _ in range(count)]
        jobs.append(Job(f"j{len(jobs)}", agent, in_session, turns, chance.choice([0, 0, 0, 0, 4])))
        runs -= count
    return jobs


class Users:
    def __init__(self, client, folder):
        self.ended = 0
        self.timeouts = 0
        self.complaints = []  # No fault may reach a caller in any other way.
        self._client = client
        self._folder = folder
        self._seats = asyncio.Semaphore(USERS)

    async def visit(self, job):
        async with self._seats:
            try:
                runs = [await self._submit(job, turn) for turn in range(len(job.turns))]
                for number in range(job.messages):
                    await self._insist(self._client.tell, "tally", job.key, Add(), id=f"m{number}")
                    self._note("told", actor=f"tally.{job.key}", id=f"m{number}")
                for run in runs:
                    await run.result()
                    self.ended += 1
            except Exception as error:
                log.exception("%s failed.", job.key)
                self.complaints.append(f"{job.key}: {error!r}")

    async def _submit(self, job, turn):
        session, id = (job.key, f"t{turn}") if job.in_session else (None, job.key)
        task = {"run": ":".join(filter(None, (job.agent, session, id))), "tools": job.turns[turn]}
        run = await self._insist(self._client.submit, job.agent, json.dumps(task), session=session, id=id)
        self._note("submitted", actor=f"{job.agent}.{session or '=' + id}", **task)
        return run

    async def _insist(self, send, *arguments, **options):
        """A call gives up after 30 s without a broker, and is safe to repeat."""
        while True:
            try:
                return await send(*arguments, **options)
            except BrokerError as error:
                if "has not answered" not in str(error):
                    raise
                self.timeouts += 1

    def _note(self, file, **fields):
        with (self._folder / file).open("a") as notes:
            notes.write(json.dumps(fields) + "\n")
