"""The checker passes what really happened, and finds each kind of fault once the evidence is tampered with."""

import copy
import os
import subprocess
import sys
from pathlib import Path

from tests.chaos import app, checker, evidence
from tests.chaos.checker import Checker, of_type
from tests.chaos.workload import Job, Users
from tests.support.waiting import until

JOB = Job("j", "front", True, [["charge", "till_fetch"], ["till_charge", "fetch"]], 3)


def one(found, type, number=0):
    return of_type(found.events, type)[number]


def fail_after(losses):
    def fail(found):
        ending = one(found, "agent.run.after", -1)
        at, ending.data["status"], found.dead_letters = found.events.index(ending), "failed", 1
        found.events[at:at] = [ending._replace(type="actor.takeover", data={})] * losses

    return fail


TAMPERINGS = [
    (checker.LOST, lambda found: found.events.remove(one(found, "agent.run.after", -1))),
    (checker.LOST, lambda found: found.events.remove(one(found, "actor.message.after", -1))),
    (checker.ENDED_TWICE, lambda found: found.events.append(one(found, "agent.run.after"))),
    (checker.ENDED_TWICE, lambda found: found.events.append(one(found, "actor.message.after"))),
    (checker.EFFECT_REPEATED, lambda found: found.effects.append(found.effects[0])),
    (checker.TWO_KEYS, lambda found: found.effects.append({**found.effects[1], "key": "another"})),
    (checker.TWO_KEYS, lambda found: found.effects[1].update(key=found.effects[3]["key"])),
    (checker.BOUGHT_AGAIN, lambda found: found.bought.append({**found.bought[0], "receipt": "another"})),
    (checker.INVENTED, lambda found: found.effects.pop()),
    (checker.INVENTED, lambda found: found.bought.pop()),
    (checker.DISORDER, lambda found: found.submitted.reverse()),
    (checker.DISORDER, lambda found: found.told.reverse()),
    (checker.UNDRAINED, lambda found: found.queued.update(mail=1)),
    (checker.FAILED, fail_after(checker.POISON - 1)),
]


async def test_the_checker_finds_each_kind_of_fault(client, serve, namespace, project, monkeypatch):
    def tampered(tamper):
        tamper(changed := copy.deepcopy(found))
        return Checker(changed)

    async def is_drained():
        return not any((await evidence.gather(url, namespace, project)).queued.values())

    monkeypatch.setattr(app, "LONGEST_CALL", 0)
    url = os.environ["NATS_URL"]
    await serve(app.front, app.till, app.Tally)
    await Users(client, project).visit(JOB)
    await until(is_drained)
    found = await evidence.gather(url, namespace, project)
    assert (Checker(found).findings(), Checker(found).counts()["runs completed"]) == ([], 2)
    for kind, tamper in TAMPERINGS:
        assert kind in {finding.kind for finding in tampered(tamper).findings()}
    poisoned = tampered(fail_after(checker.POISON))
    assert (poisoned.findings(), poisoned.counts()["failed as poison"]) == ([], 1)


def test_the_checker_imports_nothing_from_trouper():
    code = "import sys, tests.chaos.checker, tests.chaos.evidence; sys.exit('trouper' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)
