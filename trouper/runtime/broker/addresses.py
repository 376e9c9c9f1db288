"""The addresses at which other hosts can reach this one. A host's name often resolves nowhere else."""

import socket
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

import psutil

_VIRTUAL = ("docker", "br-", "bridge", "virbr", "cni", "podman", "vmnet", "vboxnet")


def reachable_at(listening_on: str) -> list[str]:
    """The likeliest first. None, for a server that listens on loopback."""
    bound = ip_address(socket.getaddrinfo(listening_on, None)[0][4][0])
    if not bound.is_unspecified:
        return [] if bound.is_loopback else [str(bound)]
    families = {socket.AF_INET, socket.AF_INET6} if bound.version == 6 else {socket.AF_INET}
    default, states = _default_interfaces(), psutil.net_if_stats()
    found = [
        (name, ip_address(each.address))
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family in families and (name not in states or states[name].isup)
    ]
    found.sort(key=lambda each: (each[0] not in default, each[0].startswith(_VIRTUAL), each[1].version))
    return [str(address) for _, address in found if not address.is_loopback and not address.is_link_local]


def _default_interfaces() -> set[str]:
    """Those that have a default route. Only Linux says."""
    with suppress(OSError):
        routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()]
        return {route[0] for route in routes if route[1] == route[7] == "00000000"}
    return set()
