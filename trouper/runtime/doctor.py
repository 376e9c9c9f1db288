"""`trouper doctor`'s checks: what would cost data or leave work undone, and what to do about it."""

import platform
import shutil
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Literal

import httpx

from trouper.actors.agent.spec import AgentSpec
from trouper.bus.bus import Bus
from trouper.bus.room import ACCEPT_BELOW
from trouper.errors import TrouperError, explain
from trouper.providers import catalog
from trouper.providers.readiness import readiness
from trouper.runtime.broker import open_bus
from trouper.runtime.inspecting import Fleet, fleet
from trouper.runtime.patience import patience
from trouper.runtime.settings import Settings

_LOW_DISK = 2**30
_WEAK_SYNC = "so a power cut can lose the last two minutes of writes. Set `sync_interval: always`."


@dataclass(frozen=True, slots=True)
class Finding:
    check: str
    level: Literal["ok", "warn", "fail"]
    text: str


async def examine(settings: Settings, agents: Sequence[AgentSpec], monitors: Sequence[str]) -> AsyncIterator[Finding]:
    yield Finding("trouper", "ok", f"Trouper {version('trouper')} on Python {platform.python_version()}.")
    for finding in _keys(agents):
        yield finding
    try:
        async with open_bus(settings) as bus, patience(bus):
            where = f"at {bus.connection.url}" if settings.access else f"embedded in {settings.home}"
            yield Finding("broker", "ok", f"NATS {'.'.join(map(str, bus.connection.server_version))}, {where}.")
            for finding in [
                *await _sync(settings, monitors),
                *await _streams(bus),
                *_room(seen := await fleet(bus), settings),
                *_work(seen),
            ]:
                yield finding
    except TrouperError as error:
        yield Finding("broker", "fail", str(error))


def _keys(agents: Sequence[AgentSpec]) -> Iterator[Finding]:
    for agent in agents:
        try:
            agent.check()
            yield Finding("keys", "ok", f"{agent.name} has what it needs for {agent.model.name}.")
        except TrouperError as error:
            yield Finding("keys", "fail", f"{agent.name}: {error}")
    if not agents:
        try:
            yield from _providers()
        except TrouperError as error:
            yield Finding("keys", "fail", str(error))


def _providers() -> Iterator[Finding]:
    chosen = catalog.chosen_models()
    if chosen["default"]:
        yield Finding("models", "ok", f"The default is {', '.join(chosen['default'])}.")
    else:
        yield Finding("keys", "warn", f"{catalog.NO_DEFAULT} `trouper doctor APP` checks an app's models.")
    used = (catalog.find(model)[0] for models in chosen.values() for model in models)
    for state in dict.fromkeys(map(readiness, used)):
        text = f"{state.provider} has {state}." if state.ready else str(state)
        yield Finding("keys", "ok" if state.ready else "warn", text)


async def _sync(settings: Settings, monitors: Sequence[str]) -> list[Finding]:
    if not settings.access:
        return [Finding("sync", "ok", "Each write is synced to disk.")]
    if not monitors:
        advice = "Check for `sync_interval: always`, or pass each server's --monitor URL."
        return [Finding("sync", "warn", f"A server does not tell its clients whether it syncs each write. {advice}")]
    return [await _ask_monitor(url) for url in monitors]


async def _ask_monitor(url: str) -> Finding:
    try:
        async with httpx.AsyncClient(base_url=url if "://" in url else f"http://{url}") as http:
            told = (await http.get("/varz")).raise_for_status().json()
        server, syncs = (
            f"{told['server_name']:.20} (NATS {told['version']})",
            told["jetstream"]["config"].get("sync_always"),
        )
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
        return Finding("sync", "fail", f"That is not the monitoring address of a JetStream server. {explain(error)}")
    if syncs:
        return Finding("sync", "ok", f"{server} syncs each write to disk.")
    return Finding("sync", "warn", f"{server} syncs on a timer, {_WEAK_SYNC}")


async def _streams(bus: Bus) -> list[Finding]:
    streams = [await bus.streams.api(f"STREAM.INFO.{each['name']}") for each in bus.subjects.streams()]
    findings = [finding for stream in streams for finding in _stream(stream)]
    copies = min(each["config"]["num_replicas"] for each in streams)
    if copies < 3:
        advice = "Losing the broker's disk loses it: keep backups, or run three servers."
        return [Finding("replicas", "warn", f"The store has {copies} replica{'s' * (copies > 1)}. {advice}"), *findings]
    return [Finding("replicas", "ok", f"The store has {copies} replicas."), *findings]


def _stream(stream: dict[str, Any]) -> Iterator[Finding]:
    config = stream["config"]
    if config["storage"] != "file" or config["discard"] != "new" or config["max_age"]:
        advice = "It needs file storage, `discard: new` and no `max_age`."
        yield Finding("streams", "fail", f"{config['name']} is set to forget what it holds. {advice}")
    if behind := [each["name"] for each in stream.get("cluster", {}).get("replicas", ()) if not each["current"]]:
        yield Finding("replicas", "warn", f"{config['name']} is offline or behind on {', '.join(behind)}.")


def _room(seen: Fleet, settings: Settings) -> Iterator[Finding]:
    if seen.store is None:
        advice = "Give the account a JetStream `max_file` below each disk's free space."
        yield Finding("space", "warn", f"The broker tells no limit, so no room is kept for begun runs. {advice}")
    elif seen.store.share >= ACCEPT_BELOW:
        yield Finding("space", "fail", f"{seen.store} is used, so new tasks are refused. Prune, or raise the limit.")
    else:
        level: Literal["ok", "warn"] = "warn" if seen.store.share >= 0.75 * ACCEPT_BELOW else "ok"
        yield Finding("space", level, f"{seen.store} is used. New tasks are refused from {ACCEPT_BELOW:.0%}.")
    if not settings.access:
        free = shutil.disk_usage(settings.home).free
        yield Finding("disk", "warn" if free < _LOW_DISK else "ok", f"{free / 2**30:,.1f} GiB is free.")


def _work(seen: Fleet) -> Iterator[Finding]:
    versions = sorted({each.version for each in seen.workers})
    running = f"{len(seen.workers)} running, on Trouper {' and '.join(versions)}." if versions else "None is running."
    yield Finding("workers", "ok" if len(versions) == 1 else "warn", running)
    for worker in seen.workers:
        for part, problem in worker.problems.items():
            yield Finding("workers", "fail", f"{worker.id}, {part}: {problem}")
    for name in seen.unhosted:
        yield Finding("backlog", "warn", f"{name} has work waiting, and no worker hosts it.")
    for actor, reason in seen.parked.items():
        yield Finding("parked", "fail", f"{actor}: {reason}")
    if seen.dead_letters:
        yield Finding("dead letters", "warn", f"There are {seen.dead_letters:,}. See `trouper dlq list`.")
