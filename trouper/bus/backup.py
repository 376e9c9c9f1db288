"""A whole namespace to a file and back, through JetStream's snapshots.

Each stream is saved at its own moment. They agree if no actor wrote meanwhile, which is checked. Clients may go on
submitting: a task is stored after its blob, and the blobs are saved last.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from nats.aio.msg import Msg
from pydantic_core import from_json, to_json

from trouper.bus import archive
from trouper.bus.access import Access
from trouper.bus.archive import Manifest, Reader, Snapshot, Writer
from trouper.bus.bus import Bus
from trouper.bus.connection import Connection, NoResponders, Unavailable
from trouper.bus.refusals import NO_STREAM, Refused, refusal
from trouper.bus.subjects import Subjects
from trouper.errors import BrokerError, Conflict, NotFound, StoreFull, Unreadable, UsageError
from trouper.loops import within

ATTEMPTS = 4
RETRY_PAUSE = 0.5
_CHUNK = 512 * 1024
_SILENCE = 30
_UNPACKING = 3600  # The broker says nothing while it unpacks a stream. Pings show that it lives.


class _NoAnswer(BrokerError):
    pass


async def backup(access: Access, namespace: str, file: Path) -> Manifest:
    """Save every stream, with its consumers. Raises `Conflict` if actors are too busy for them to agree."""
    async with archive.writing(file) as writer, Bus(access, namespace=namespace) as bus:
        connection, subjects = bus.connection, bus.subjects
        for attempt in range(ATTEMPTS):
            await asyncio.sleep(attempt * RETRY_PAUSE)
            writer.clear()
            time, before = datetime.now(UTC), await _progress(connection, subjects)
            if not _holds_data(await _existing(connection, subjects)):
                raise NotFound(f"The namespace {namespace} at {access} holds nothing. Check it, and NATS_URL.")
            saved = [await _save(connection, name, writer) for name in _names(subjects)]
            if await _progress(connection, subjects) == before:
                version = connection.server_version
                manifest = Manifest(
                    format=archive.FORMAT, namespace=namespace, time=time, server_version=version, streams=saved
                )
                writer.finish(manifest)
                return manifest
        raise Conflict(
            f"Actors wrote during each of {ATTEMPTS} attempts, so the streams would not agree. Nothing was saved. "
            "Stop the workers, and back up again."
        )


async def restore(access: Access, namespace: str, file: Path, *, replicas: int | None = None) -> Manifest:
    """Fill an empty namespace. Until that is complete, nothing can connect to it."""
    subjects = Subjects(namespace)
    with Reader.open(file) as reader:
        manifest = reader.manifest
        if manifest.namespace != namespace:
            raise UsageError(
                f"{file} is of the namespace {manifest.namespace}, not {namespace}, and a restore cannot rename it. "
                f"Pass `--namespace {manifest.namespace}`."
            )
        if unknown := {each.name for each in manifest.streams} - set(_names(subjects)):
            raise Unreadable(
                f"{file} holds an unknown stream, {min(unknown)}. Restore it with the Trouper that made it."
            )
        await asyncio.to_thread(reader.verify)
        async with Connection(access) as connection:
            await _be_alone(connection, subjects)
            if await _is_marked(connection, subjects):
                await _wipe(connection, subjects)
            elif _holds_data(await _existing(connection, subjects)):
                raise Conflict(
                    f"The namespace {namespace} at {access} already holds data, and is unchanged. "
                    "Restore on a new broker, or set TROUPER_HOME to a new folder for the embedded one."
                )
            async with Bus(access, namespace=namespace, replicas=replicas):  # Which makes any stream that is missing.
                fresh = await _existing(connection, subjects)
            await _replace(connection, subjects, reader, fresh)
    return manifest


def _names(subjects: Subjects) -> list[str]:
    return [each["name"] for each in subjects.streams()]


def _holds_data(streams: dict[str, dict[str, Any]]) -> bool:
    return any(info["state"]["messages"] for info in streams.values())


async def _progress(connection: Connection, subjects: Subjects) -> list[int]:
    """Mail counts too: a timer that is due moves to another lane without a journal entry."""
    streams = (subjects.journal_stream, subjects.mail_stream)
    return [(await _api(connection, f"STREAM.INFO.{name}"))["state"]["last_seq"] for name in streams]


async def _save(connection: Connection, stream: str, writer: Writer) -> Snapshot:
    about = await _snapshot(connection, stream, writer.write)
    return writer.end_snapshot(stream, about["config"], about["state"])


async def _snapshot(connection: Connection, stream: str, write: Callable[[bytes], None]) -> dict[str, Any]:
    ended, count = asyncio.Event(), 0
    failure: Exception | None = None

    def end(error: Exception | None) -> None:
        nonlocal failure
        if not ended.is_set():
            failure = error
            ended.set()

    def break_off() -> None:
        end(BrokerError(f"The broker broke off its snapshot of {stream}. Try again."))

    async def on_chunk(chunk: Msg) -> None:
        nonlocal count
        count += 1
        is_in_order = not chunk.reply or chunk.reply.endswith(f".{count}")
        if not is_in_order or (chunk.headers or {}).get("Status", "204") != "204":
            break_off()
        elif not chunk.data:
            end(None)
        elif not ended.is_set():
            try:
                write(chunk.data)  # Blocking, so that a slow disk holds back the socket and fills no memory.
            except OSError as error:
                end(error)
            if chunk.reply:
                await connection.publish(chunk.reply)

    subscription = await connection.subscribe(connection.new_inbox(), on_chunk, on_gap=break_off)
    try:
        answer = await _api(connection, f"STREAM.SNAPSHOT.{stream}", {"deliver_subject": subscription.subject})
        while not ended.is_set():
            before = count
            if not await within(_SILENCE, ended.wait()) and count == before:
                break_off()
    finally:
        await subscription.close()
    if failure:
        raise failure
    return answer


async def _be_alone(connection: Connection, subjects: Subjects) -> None:
    """A worker would make anew the streams that are missing, and take tasks before their journals are back."""

    async def answer(probe: Msg) -> None:
        await connection.publish(probe.reply)

    restorers = f"{subjects.namespace}.worker.restoring"
    for subject, who in ((subjects.roll_call(), "A worker"), (restorers, "Another restore")):
        try:
            await connection.request(subject)
        except NoResponders:
            continue
        except Unavailable:
            pass  # It is there, and frozen.
        raise Conflict(f"{who} is using the namespace {subjects.namespace}. Stop it, and restore again.")
    await connection.subscribe(restorers, answer)


async def _is_marked(connection: Connection, subjects: Subjects) -> bool:
    return bool(await _info(connection, subjects.restore_mark))


async def _replace(
    connection: Connection, subjects: Subjects, reader: Reader, fresh: dict[str, dict[str, Any]]
) -> None:
    def layout(stream: str) -> dict[str, Any]:
        config = fresh.get(stream, fresh[subjects.journal_stream])["config"]
        return {key: config.get(key) for key in ("num_replicas", "placement")}

    mark = subjects.restore_mark
    await _api(connection, f"STREAM.CREATE.{mark}", {"name": mark, "storage": "file", **layout(mark)})
    try:
        for snapshot in reader.manifest.streams:
            await _insist(partial(_delete, connection, snapshot.name))
        for snapshot in reversed(reader.manifest.streams):  # What wakes actors comes last.
            await _insist(partial(_load, connection, reader, snapshot, snapshot.config | layout(snapshot.name)))
    except (Refused, StoreFull, Unreadable):
        # Only after a definite answer. Without one, the broker may yet finish a stream, so the mark must stay.
        await _wipe(connection, subjects)
        raise
    await _insist(partial(_delete, connection, mark))


async def _insist(step: Callable[[], Awaitable[None]]) -> None:
    """A cluster now and then drops a request about a stream that it has just made or deleted."""
    for _ in range(ATTEMPTS - 1):
        with suppress(_NoAnswer):
            return await step()
    return await step()


async def _delete(connection: Connection, stream: str) -> None:
    await _api(connection, f"STREAM.DELETE.{stream}", unless=NO_STREAM)


async def _load(connection: Connection, reader: Reader, snapshot: Snapshot, config: dict[str, Any]) -> None:
    await _delete(connection, snapshot.name)  # What an earlier attempt has left.
    begun = await _api(connection, f"STREAM.RESTORE.{snapshot.name}", {"config": config, "state": snapshot.state})
    for chunk in reader.chunks(snapshot, min(_CHUNK, connection.client.max_payload)):
        await _ask(connection, begun["deliver_subject"], chunk)
    state = (await _ask(connection, begun["deliver_subject"], b"", timeout=_UNPACKING))["state"]
    if state["last_seq"] < snapshot.state["last_seq"]:
        raise Unreadable(
            f"The broker restored {snapshot.name} up to message {state['last_seq']:,} of "
            f"{snapshot.state['last_seq']:,}. Restore on the version of NATS that the backup was made on."
        )
    if reader.manifest.server_version < (2, 10) <= connection.server_version:
        await _make_index_durable(connection, snapshot.name, is_empty=not state["messages"])


async def _make_index_durable(connection: Connection, stream: str, *, is_empty: bool) -> None:
    """NATS 2.10 deletes 2.9's index, and then has it in memory alone. Each of these makes it write its own.

    Otherwise, once killed, it would bring back deleted messages, and count an empty queue from 1 again.
    """
    if is_empty:
        await _api(connection, f"STREAM.PURGE.{stream}")
    else:
        await _snapshot(connection, stream, lambda _: None)


async def _wipe(connection: Connection, subjects: Subjects) -> None:
    for name in (*_names(subjects), subjects.restore_mark):
        await _insist(partial(_delete, connection, name))


async def _existing(connection: Connection, subjects: Subjects) -> dict[str, dict[str, Any]]:
    return {name: info for name in _names(subjects) if (info := await _info(connection, name))}


async def _info(connection: Connection, stream: str) -> dict[str, Any]:
    return await _api(connection, f"STREAM.INFO.{stream}", unless=NO_STREAM)


async def _api(connection: Connection, path: str, body: object = None, *, unless: int | None = None) -> dict[str, Any]:
    try:
        return await _ask(connection, f"$JS.API.{path}", b"" if body is None else to_json(body))
    except Refused as error:
        if unless and error.code == unless:
            return {}
        raise


async def _ask(connection: Connection, subject: str, data: bytes, timeout: float = _SILENCE) -> dict[str, Any]:
    """Once only, unlike `Streams.api`: neither a snapshot nor a chunk can be asked for or sent twice."""
    try:
        said = await connection.request(subject, data, timeout=timeout)
    except Unavailable:
        raise _NoAnswer(
            f"JetStream at {connection.url} did not answer. Check that it runs and permits this user, and try again."
        ) from None
    if said.startswith(b"-ERR"):
        raise Refused(None, said.decode(errors="replace"))
    answer: dict[str, Any] = from_json(said) if said else {}
    if error := answer.get("error"):
        raise refusal(error.get("err_code"), error.get("description"))
    return answer
