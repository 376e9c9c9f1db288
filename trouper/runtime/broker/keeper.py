"""Keeps the embedded broker running for as long as any process uses it.

This runs as a script of its own, on the standard library alone so that it starts at once.
Its arguments are the server's binary and a descriptor that holds `server.lock`.
"""

import fcntl
import os
import signal
import subprocess
import sys
import threading


def main(binary: str, server_lock: int) -> None:
    def wait_until_unused() -> None:
        # Held until exit, so that a newcomer waits for this broker to be gone.
        fcntl.flock(os.open("users.lock", os.O_RDWR), fcntl.LOCK_EX)
        os.kill(os.getpid(), signal.SIGTERM)

    signals = {signal.SIGTERM, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    threading.Thread(target=wait_until_unused, daemon=True).start()
    while True:
        # The server shares the lock: two servers on one store would corrupt it.
        server = subprocess.Popen([binary, "-c", "broker.conf"], pass_fds=[server_lock])
        while server.poll() is None:
            if signal.sigwait(signals) == signal.SIGTERM:
                server.terminate()
                server.wait()
                os.close(server_lock)
                return
        if server.returncode > 0 and server.returncode != 2:  # It refused to start. 2 is a Go panic.
            sys.exit(1)
        threading.Event().wait(0.2)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
