"""Real NATS servers for the tests: a local process, or a container."""

import signal
import socket
import subprocess


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class LocalBroker:
    def __init__(self, binary, folder, config="jetstream {}"):
        self.port = free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        self.folder = folder
        self._command = [binary, "-c", "nats.conf", "-a", "127.0.0.1", "-p", str(self.port), "-l", "nats.log"]
        (folder / "nats.conf").write_text(config.replace("jetstream {", 'jetstream {\nstore_dir: "store"\n'))
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command, cwd=self.folder)
        while self.process.poll() is None:
            try:
                with socket.create_connection(("127.0.0.1", self.port)) as probe:
                    if probe.recv(4) == b"INFO":
                        return
            except OSError:
                try:
                    self.process.wait(0.01)
                except subprocess.TimeoutExpired:
                    continue
        raise RuntimeError((self.folder / "nats.log").read_text())

    def stop(self):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()

    def restart(self):
        self.stop()
        self.start()


class ContainerBroker:
    def __init__(self, image):
        from testcontainers.core.container import DockerContainer
        from testcontainers.core.wait_strategies import LogMessageWaitStrategy

        container = DockerContainer(image, command="-js").with_exposed_ports(4222)
        self._container = container.waiting_for(LogMessageWaitStrategy("Server is ready")).start()
        self.url = f"nats://{container.get_container_host_ip()}:{container.get_exposed_port(4222)}"

    def stop(self):
        self._container.stop()
