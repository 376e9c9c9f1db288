"""Checking that a broker will do, and giving it a namespace's streams."""

import asyncio
import logging
import time
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json

from trouper.bus.connection import NoResponders, Unavailable
from trouper.bus.refusals import IN_USE, NO_PEERS, NO_STREAM, NOT_CLUSTERED, Refused
from trouper.bus.subjects import Subjects
from trouper.errors import BrokerError

if TYPE_CHECKING:
    from trouper.bus.streams import Streams

log = logging.getLogger("trouper")
_OLDEST_SERVER = (2, 9, 10)
_OLDEST_TO_REPLICATE = (2, 10, 27)
_NOT_ENABLED = 10039
_CLUSTER_REPLICAS, _MOST_REPLICAS = 3, 5
_JOINING_SECONDS = 30


class Provisioning:
    def __init__(self, streams: "Streams", subjects: Subjects, replicas: int | None) -> None:
        self._streams = streams
        self._connection = streams.connection
        self._subjects = subjects
        self._replicas = replicas

    async def check_server(self) -> None:
        connection, url = self._connection, self._connection.url
        if connection.server_version < _OLDEST_SERVER:
            raise BrokerError(f"The broker at {url} is older than NATS 2.9.10. Upgrade it.")
        try:
            answer = from_json(await connection.request("$JS.API.INFO"))
        except Unavailable as error:
            if connection.is_clustered and "permissions violation" not in str(connection.client.last_error).lower():
                return  # A cluster is silent until it has a leader, which the next call waits for.
            if isinstance(error, NoResponders):
                raise BrokerError(f"The broker at {url} has no JetStream. Start it with `-js`.") from None
            raise BrokerError(f"JetStream at {url} does not answer. Check this user's permissions.") from None
        if answer.get("error", {}).get("err_code") == _NOT_ENABLED:
            raise BrokerError(f"This user's account at {url} has no JetStream. Enable it for the account.")

    async def create_streams(self) -> None:
        """One that exists stays as it is, since an operator may have tuned it."""
        api = self._streams.api
        # With some streams and not others, workers would repeat what was done, or drop what was not.
        if await api(f"STREAM.INFO.{self._subjects.restore_mark}", unless={NO_STREAM}):
            raise BrokerError(
                f"A restore of the namespace {self._subjects.namespace} has not finished. "
                "Wait for it or, if it was stopped, run `trouper restore` again."
            )
        journal = await api(f"STREAM.INFO.{self._subjects.journal_stream}", unless={NO_STREAM})
        for config in self._subjects.streams():
            name = config["name"]
            if existing := await api(f"STREAM.INFO.{name}", unless={NO_STREAM}):
                self._check_existing(name, existing["config"]["num_replicas"])
                continue
            if config.get("retention") == "workqueue" and journal and journal["state"]["messages"]:
                # It was deleted. If it counted from 1 again, the journal's cursors would pass over new mail.
                if self._connection.server_version < (2, 10):
                    raise BrokerError(f"The stream {name} was deleted. Restore it, or upgrade to NATS 2.10.")
                config["first_seq"] = time.time_ns() // 1000
            await self._create(config, self._replicas or (_CLUSTER_REPLICAS if self._connection.is_clustered else 1))

    def _check_existing(self, name: str, replicas: int) -> None:
        self._check_fence(replicas, f"The stream {name} has {replicas} replicas", "reduce the stream to one")
        if self._replicas and replicas < self._replicas:
            log.warning(
                "TROUPER_REPLICAS applies only to new streams, and %s has %d. Run: nats stream edit %s --replicas %d",
                *(name, replicas, name, self._replicas),
            )

    def _check_fence(self, replicas: int, problem: str, remedy: str) -> None:
        if replicas > 1 and (version := self._connection.server_version) < _OLDEST_TO_REPLICATE:
            raise BrokerError(
                f"{problem}, and the broker at {self._connection.url} is NATS {'.'.join(map(str, version))}. "
                "Before 2.10.27, a replicated stream can let two writers through the journal's fence when its "
                f"leader changes, so work would be done twice. Upgrade every server, or {remedy}."
            )

    async def _create(self, config: dict[str, Any], replicas: int) -> None:
        name, connection = config["name"], self._connection
        if replicas > _MOST_REPLICAS:
            raise self._too_many(replicas, f"NATS keeps at most {_MOST_REPLICAS}")
        if connection.is_clustered:
            self._check_fence(replicas, f"The stream {name} would get {replicas} replicas", "set TROUPER_REPLICAS=1")
        shortages = 0
        while True:
            try:
                await self._streams.api(f"STREAM.CREATE.{name}", {**config, "num_replicas": replicas}, unless={IN_USE})
                return
            except Refused as refused:
                if refused.code == NOT_CLUSTERED and self._replicas is None:
                    replicas = 1  # A lone leaf node names a cluster too.
                    continue
                if refused.code == NOT_CLUSTERED:
                    raise self._too_many(replicas, "it is a single server") from None
                if refused.code != NO_PEERS:
                    raise
                # A cluster knows nothing of a server that has yet to join it. Only the URL, or time, can tell.
                if shortages >= _JOINING_SECONDS and connection.servers_listed < replicas:
                    why = f"its cluster has had too few servers for {_JOINING_SECONDS} s ({refused.description})"
                    raise self._too_many(replicas, why) from None
                if shortages % 60 == 2:
                    log.warning("The stream %s waits for %d servers to join (TROUPER_REPLICAS).", name, replicas)
                shortages += 1
                await asyncio.sleep(1)

    def _too_many(self, replicas: int, why: str) -> BrokerError:
        return BrokerError(
            f"The broker at {self._connection.url} cannot keep {replicas} replicas of a stream: {why}. "
            "Set TROUPER_REPLICAS to no more than the number of its servers."
        )
