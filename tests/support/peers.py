"""Servers that know of each other."""

import json
import socket

from tests.support.broker import free_port
from tests.support.waiting import until


async def start_peers(start_broker, count, config=""):
    ports = [free_port() for _ in range(count)]
    routes = json.dumps([f"nats://127.0.0.1:{port}" for port in ports])
    cluster = 'server_name: n{0}\ncluster {{ name: test, listen: "127.0.0.1:{0}", routes: {1} }}\n'
    brokers = [start_broker(cluster.format(port, routes) + config) for port in ports]
    await until(lambda: all(len(_greeting(each).get("connect_urls", ())) == count for each in brokers))
    return brokers


def _greeting(broker):
    with socket.create_connection(("127.0.0.1", broker.port)) as probe, probe.makefile() as lines:
        return json.loads(lines.readline().removeprefix("INFO"))
