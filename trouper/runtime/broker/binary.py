"""Finding a `nats-server`: the system's, else one from the distribution or its makers, fetched once."""

import hashlib
import io
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import urllib.request
from pathlib import Path

from platformdirs import user_cache_path

from trouper.errors import BrokerError, explain

OLDEST = (2, 10, 0)  # The first that can sync each write.
RELEASE = "v2.10.27"
RELEASES = "https://github.com/nats-io/nats-server/releases/download"
_NEWER_SUITE = {"bookworm": "trixie"}  # Debian 12 ships 2.9, and runs Debian 13's build as it is.
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def find_server(configured: Path | None = None) -> Path:
    if configured:
        if not is_new_enough(configured):
            raise BrokerError(f"{configured} is not nats-server 2.10 or later. Correct TROUPER_NATS_SERVER.")
        return configured.absolute()
    cached = user_cache_path("trouper") / "nats-server"
    for candidate in (shutil.which("nats-server"), "/usr/sbin/nats-server", cached):
        if candidate and is_new_enough(Path(candidate)):
            return Path(candidate).absolute()
    _fetch(cached)
    return cached


def is_new_enough(binary: Path) -> bool:
    try:
        said = subprocess.run([binary, "--version"], capture_output=True, text=True, timeout=30, env={}).stdout
    except (OSError, subprocess.SubprocessError):
        return False
    version = re.search(r"v(\d+)\.(\d+)\.(\d+)", said)
    return version is not None and tuple(map(int, version.groups())) >= OLDEST


def _fetch(target: Path) -> None:
    failures = []
    for source, fetch in (
        ("the distribution's signed package", from_apt),
        ("the makers' release", from_release),
    ):
        if fetch is from_apt and not shutil.which("apt-get"):
            continue
        print(f"trouper: fetching nats-server into {target.parent}, once, from {source}.", file=sys.stderr)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
                if not is_new_enough(binary := fetch(Path(scratch))):
                    raise ValueError("it is older than 2.10, or does not run here")
                binary.replace(target)
                return
        except (OSError, ValueError, LookupError, tarfile.TarError, subprocess.SubprocessError) as error:
            failures.append(f"{source}: {explain(error)}")
    raise BrokerError(
        f"No nats-server 2.10 or later is installed, and none could be fetched ({'; '.join(failures)}). "
        "Put one on your PATH, or set NATS_URL to a running broker."
    )


def from_apt(scratch: Path) -> Path:
    """Through the system's own mirror and keys, with lists of its own so that it needs no root."""

    def run(*command: str) -> str:
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, timeout=600)
        if done.returncode:
            raise OSError(done.stderr.strip().rpartition("\n")[2])
        return done.stdout

    system = platform.freedesktop_os_release()
    codename = system["VERSION_CODENAME"]
    targets = run("apt-get", "indextargets", "--no-release-info", "--format", "$(RELEASE) $(COMPONENT) $(REPO_URI)")
    component = "universe" if system["ID"] == "ubuntu" else "main"
    prefix = f"{codename} {component} "
    mirrors = [line.removeprefix(prefix) for line in targets.splitlines() if line.startswith(prefix)]
    mirror = next((each for each in mirrors if system["ID"] in each), None) or mirrors[0]
    keyring = f"/usr/share/keyrings/{system['ID']}-archive-keyring.gpg"
    suite = _NEWER_SUITE.get(codename, codename)
    (scratch / "sources.list").write_text(f"deb [signed-by={keyring}] {mirror} {suite} {component}\n")
    (scratch / "lists/partial").mkdir(parents=True)
    (scratch / "apt.conf").write_text(
        f'Dir::Etc::SourceList "{scratch}/sources.list";\nDir::Etc::SourceParts "-";\n'
        f'Dir::State::Lists "{scratch}/lists";\nDir::Cache "{scratch}";\nAcquire::Languages "none";\n'
        "#clear APT::Update;\n#clear APT::Default-Release;\n"
    )
    run("apt-get", "-c", "apt.conf", "update")
    run("apt-get", "-c", "apt.conf", "download", "nats-server")
    run("dpkg", "-x", str(max(scratch.glob("*.deb"))), "unpacked")
    return max((scratch / "unpacked").glob("usr/*bin/nats-server"))


def from_release(scratch: Path, releases: str = RELEASES) -> Path:
    def download(file: str) -> bytes:
        with urllib.request.urlopen(f"{releases}/{RELEASE}/{file}", timeout=60) as response:
            return bytes(response.read())

    machine = platform.machine().lower()
    name = f"nats-server-{RELEASE}-{platform.system().lower()}-{_ARCHITECTURES.get(machine, machine)}"
    published = [line.split() for line in download("SHA256SUMS").decode().splitlines()]
    archive = download(f"{name}.tar.gz")
    if [hashlib.sha256(archive).hexdigest(), f"{name}.tar.gz"] not in published:
        raise ValueError(f"{name}.tar.gz does not match its published SHA-256")
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        member = tar.extractfile(f"{name}/nats-server")
        (binary := scratch / "nats-server").write_bytes(member.read() if member else b"")
    binary.chmod(0o755)
    return binary
