"""Holds the evidence against the guarantees. It imports nothing from Trouper, so it shares none of its mistakes."""

import json
from collections import Counter, defaultdict
from typing import NamedTuple

LOST = "lost"
ENDED_TWICE = "ended twice"
FAILED = "failed without cause"
EFFECT_REPEATED = "effect repeated"
TWO_KEYS = "idempotency key changed or shared"
BOUGHT_AGAIN = "recorded reply bought again"
INVENTED = "result without its effect"
DISORDER = "order broken"
UNDRAINED = "queue not drained"

POISON = 5  # Work that loses its worker this often in a row is failed on purpose.
ENDINGS = ("agent.run.after", "agent.run.error")
HANDLED = ("actor.message.after", "actor.message.failed")
PROGRESS = ("llm.call.after", "tool.call.after", *ENDINGS, *HANDLED)


class Finding(NamedTuple):
    kind: str
    detail: str


def grouped(items, key):
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def of_type(events, *types):
    return [event for event in events if event.type in types]


def has_failed(event):
    return event.type == "actor.message.failed" or (event.type in ENDINGS and event.data["status"] != "completed")


class Checker:
    def __init__(self, evidence):
        self._evidence = evidence
        self._runs = grouped(evidence.events, lambda event: event.run)
        self._actors = grouped(evidence.events, lambda event: event.actor)
        self._effects = grouped(evidence.effects, lambda line: (line["run"], line["step"]))
        self._bought = grouped(evidence.bought, lambda line: (line["run"], line["step"]))
        self.poisoned = list(self._poisoned())

    def findings(self):
        checks = (self._endings, self._repeats, self._purchases, self._results, self._sessions, self._messages)
        return [Finding(*found) for check in (*checks, self._leftovers) for found in check()]

    def counts(self):
        evidence, types = self._evidence, Counter(event.type for event in self._evidence.events)
        return {
            "runs acknowledged": len(evidence.submitted),
            "runs completed": sum(not has_failed(event) for event in of_type(evidence.events, *ENDINGS)),
            "messages acknowledged": len(evidence.told),
            "messages handled": types["actor.message.after"],
            "failed as poison": len(self.poisoned),
            "dead letters": evidence.dead_letters,
            "takeovers": types["actor.takeover"],
            "effects": len(self._effects),
            "tool calls left in doubt": types["tool.call.lost"],
            "idempotent effects done again": sum(
                len(each) - 1 for each in self._effects.values() if each[0]["idempotent"]
            ),
            "replies recorded": types["llm.call.after"],
            "replies bought and not recorded": len(evidence.bought) - types["llm.call.after"],
        }

    def _poisoned(self):
        """The failures that come after enough losses in a row, of the actor's own worker or of a toolset's."""
        for events in self._actors.values():
            losses = Counter()
            for event in events:
                if has_failed(event) and max(losses["actor.takeover"], losses["tool.call.lost"]) >= POISON:
                    yield event
                losses[event.type] += 1
                if event.type in PROGRESS:
                    losses.clear()

    def _endings(self):
        for run in (line["run"] for line in self._evidence.submitted):
            endings = of_type(self._runs[run], *ENDINGS)
            if len(endings) != 1:
                yield ENDED_TWICE if endings else LOST, f"{run} has {len(endings)} endings"
        for event in self._evidence.events:
            if has_failed(event) and event not in self.poisoned:
                yield FAILED, f"{event.run or event.actor}: {event.data.get('error')}"

    def _repeats(self):
        for (run, step), done in self._effects.items():
            if len(done) > 1 and not done[0]["idempotent"]:
                yield EFFECT_REPEATED, f"step {step} of {run} took effect {len(done)} times"
            elif len(done) > self._attempts(run, step, "tool.call.before", offset=1):
                yield EFFECT_REPEATED, f"step {step} of {run} took effect more often than the journal began it"
            if len({line["key"] for line in done}) > 1:
                yield TWO_KEYS, f"step {step} of {run} had more than one key"
        for key, done in grouped(self._evidence.effects, lambda line: line["key"]).items():
            if len({(line["run"], line["step"]) for line in done}) > 1:
                yield TWO_KEYS, f"{key} served more than one call"

    def _attempts(self, run, step, type, offset=0):
        """How often the journal began a call. A recorded reply ends the model's step, and starts a tool's."""
        replies = attempts = 0
        for event in self._runs[run]:
            attempts += event.type == type and replies == step + offset
            replies += event.type == "llm.call.after"
        return attempts

    def _purchases(self):
        for (run, step), bought in self._bought.items():
            if len(bought) > (begun := self._attempts(run, step, "llm.call.before")):
                yield BOUGHT_AGAIN, f"reply {step} of {run} was bought {len(bought)} times, and begun {begun} times"
        for run in (line["run"] for line in self._evidence.submitted):
            for step, reply in enumerate(of_type(self._runs[run], "llm.call.after")):
                calls = reply.data["tool_calls"]
                receipt = (calls[0]["arguments"] if calls else json.loads(reply.data["text"]))["receipt"]
                if receipt not in (line["receipt"] for line in self._bought.get((run, step), ())):
                    yield INVENTED, f"reply {step} of {run} was never bought for that step"

    def _results(self):
        for line in self._evidence.submitted:
            run, events = line["run"], self._runs[line["run"]]
            if not (answer := self._answer(run)):
                continue
            outcomes = of_type(events, "tool.call.after", "tool.call.error")
            if not len(outcomes) == len(answer["results"]) == len(line["tools"]):
                yield INVENTED, f"{run} has {len(outcomes)} outcomes for {len(line['tools'])} calls"
            in_doubt = {event.data["id"] for event in of_type(events, "tool.call.lost")}
            for step, (outcome, said) in enumerate(zip(outcomes, answer["results"], strict=False)):
                receipts = [each["receipt"] for each in self._effects.get((run, step), ())]
                if outcome.type == "tool.call.after" and not (outcome.data["result"] == said and said in receipts):
                    yield INVENTED, f"step {step} of {run} claims {said}, and its effects were {receipts}"
                elif outcome.type == "tool.call.error" and outcome.data["id"] not in in_doubt:
                    yield FAILED, f"step {step} of {run}: {outcome.data['error']}"

    def _answer(self, run):
        completed = [event for event in of_type(self._runs[run], *ENDINGS) if not has_failed(event)]
        return json.loads(completed[0].data["output"]) if completed else None

    def _sessions(self):
        for actor, lines in grouped(self._evidence.submitted, lambda line: line["actor"]).items():
            runs = [line["run"] for line in lines]
            turns = [event.run for event in of_type(self._actors[actor], "agent.run.before", *ENDINGS)]
            if turns != [run for run in runs for _ in ("before", "after")][: len(turns)]:
                yield DISORDER, f"{actor} was sent {runs}, and began and ended {turns}"
            for turn, run in enumerate(runs):
                if (answer := self._answer(run)) and answer["earlier"] != runs[:turn]:
                    yield DISORDER, f"the model was shown {answer['earlier']} before {run}"

    def _messages(self):
        for actor, lines in grouped(self._evidence.told, lambda line: line["actor"]).items():
            sent = [line["id"] for line in lines]
            handled = [event.data["id"] for event in of_type(self._actors[actor], *HANDLED)]
            counts = [event.data["answer"] for event in of_type(self._actors[actor], "actor.message.after")]
            if missing := set(sent) - set(handled):
                yield LOST, f"{actor} never handled {sorted(missing)}"
            elif len(handled) > len(set(handled)):
                yield ENDED_TWICE, f"{actor} handled {handled}"
            elif handled != sent or counts != list(range(1, len(counts) + 1)):
                yield DISORDER, f"{actor} was sent {sent}, handled {handled} and counted {counts}"

    def _leftovers(self):
        for queue, count in self._evidence.queued.items():
            if count:
                yield UNDRAINED, f"{count} messages are left in {queue}"
        if self._evidence.dead_letters != len(self.poisoned):
            yield FAILED, f"there are {self._evidence.dead_letters} dead letters for {len(self.poisoned)} poisoned"
