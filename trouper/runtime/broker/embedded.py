"""The project's own broker: a real `nats-server`, started by the first process that needs it.

Three file locks do the coordinating, because the kernel lets go of a dead process's locks:
every user shares `users.lock`, the server holds `server.lock`, and `start.lock` lets one in at a time.
"""

import os
import secrets
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, ValidationError

from trouper.errors import BrokerError, UsageError
from trouper.runtime.broker.binary import find_server

_LOOPBACK = "127.0.0.1"
_START_TIMEOUT = 120  # A large store takes a while to open.


class Endpoint(BaseModel, frozen=True):
    host: str
    port: int
    token: str = Field(repr=False)

    @property
    def local_host(self) -> str:
        return {"0.0.0.0": _LOOPBACK, "::": "::1"}.get(self.host, self.host)

    @property
    def url(self) -> str:
        return self.url_at(self.local_host)

    def url_at(self, host: str) -> str:
        return f"nats://{self.token}@{f'[{host}]' if ':' in host else host}:{self.port}"

    def config(self) -> str:
        return f"""host: "{self.host}"
port: {self.port}
authorization {{ token: "{self.token}" }}
jetstream {{ store_dir: "store", sync_interval: always }}
pid_file: "broker.pid"
"""

    def answers(self) -> bool:
        with suppress(OSError), socket.create_connection((self.local_host, self.port), timeout=1) as probe:
            return probe.recv(4) == b"INFO"
        return False


class Embedded:
    def __init__(self, home: Path, binary: Path | None = None) -> None:
        self.home = home
        self.keeper: subprocess.Popen[bytes] | None = None  # Set if this process started the broker.
        self._binary = binary
        self._held = ExitStack()

    def join(self, listen: tuple[str, int] | None = None) -> Endpoint:
        """Attach to the broker, starting it if need be. It stays up until everyone has left."""
        if os.name != "posix":
            raise UsageError("The embedded broker needs Linux or macOS. Run `nats-server -js` and set NATS_URL.")
        import fcntl

        try:
            self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._write(".gitignore", "*\n", unless_there=True)
            fcntl.flock(self._held.enter_context(self._open("users.lock")), fcntl.LOCK_SH)
        except OSError as error:
            raise BrokerError(
                f"Cannot keep the broker's data in {self.home}: {error.strerror}. Set TROUPER_HOME."
            ) from None
        with self._open("start.lock") as starting:
            fcntl.flock(starting, fcntl.LOCK_EX)
            give_up_at = time.monotonic() + _START_TIMEOUT
            while time.monotonic() < give_up_at and (self.keeper is None or self.keeper.poll() is None):
                with self._open("server.lock") as server_lock, suppress(BlockingIOError):
                    fcntl.flock(server_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if self.keeper is None:
                        self._start(server_lock, listen)
                if (endpoint := self._endpoint()) and endpoint.answers():
                    return endpoint
                time.sleep(0.005)
        said = (self.home / "broker.log").read_text(errors="replace").strip().splitlines()[-1:]
        raise BrokerError(f"The broker did not start: {''.join(said)} See {self.home / 'broker.log'}.")

    def leave(self) -> None:
        self._held.close()

    def _start(self, server_lock: IO[str], listen: tuple[str, int] | None) -> None:
        binary, before = find_server(self._binary), self._endpoint()
        # The same address and token as last time, so that whoever was connected can come back.
        host, port = listen or (_LOOPBACK, 0)
        try:
            port = _free_port(host, port) if port else _any_port(host, before.port if before else 0)
        except OSError as error:
            raise BrokerError(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another address.") from None
        endpoint = Endpoint(host=host, port=port, token=before.token if before else secrets.token_hex(24))
        self._write("broker.conf", endpoint.config())
        self._write("broker.json", endpoint.model_dump_json())
        with self._open("broker.log") as log:
            log.truncate(0)
            self.keeper = subprocess.Popen(
                [
                    sys.executable,
                    "-IS",
                    Path(__file__).with_name("keeper.py"),
                    binary,
                    str(server_lock.fileno()),
                ],
                cwd=self.home,
                env={name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[server_lock.fileno()],
                start_new_session=True,
            )
        threading.Thread(target=self.keeper.wait, daemon=True).start()  # So that it leaves no zombie.

    def _endpoint(self) -> Endpoint | None:
        try:
            return Endpoint.model_validate_json((self.home / "broker.json").read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def _open(self, name: str) -> IO[str]:
        return open(self.home / name, "a", opener=lambda path, flags: os.open(path, flags, 0o600))

    def _write(self, name: str, text: str, *, unless_there: bool = False) -> None:
        if not (unless_there and (self.home / name).exists()):
            with self._open(name) as file:
                file.truncate(0)
                file.write(text)


def parse_address(text: str) -> tuple[str, int]:
    """From `HOST:PORT`, `HOST` or `PORT`. Port 0 means any."""
    try:
        parts = urlsplit(f"//:{text}" if text.isdigit() else f"//{text.removeprefix('nats://')}")
        return parts.hostname or _LOOPBACK, parts.port or 0
    except ValueError:
        raise UsageError(f"{text!r} is not an address. Write it as HOST:PORT, such as 0.0.0.0:8080.") from None


def _any_port(host: str, preferred: int) -> int:
    try:
        return _free_port(host, preferred)
    except OSError:
        return _free_port(host, 0)


def _free_port(host: str, port: int) -> int:
    with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        return int(probe.getsockname()[1])
