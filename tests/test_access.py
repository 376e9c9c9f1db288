"""Ways to reach a broker: credentials, TLS, and several servers."""

import asyncio
import json
import signal
import socket
from contextlib import asynccontextmanager
from datetime import datetime
from urllib.parse import quote

import pytest
from cryptography.hazmat.primitives import serialization

import trouper
from tests.support.broker import free_port
from tests.support.credentials import Authority, Operator
from tests.support.peers import start_peers
from tests.support.waiting import logged, until
from trouper import Agent, BrokerError, NotFound, UsageError
from trouper.bus import connection, dialing
from trouper.bus.access import Access
from trouper.bus.connection import Connection
from trouper.runtime.settings import Settings
from trouper.testing import ScriptedModel

JETSTREAM = "jetstream {}\n"
PASSWORD = "hunter2 @:/,#?%41é"
TOKEN = 'authorization { token: "hunter2" }\n'
USER = f'authorization {{ user: "ann", password: "{PASSWORD}" }}\n'


@pytest.fixture
def authority(project):
    return Authority(project / "authority")


@pytest.fixture
def stranger(project):
    return Authority(project / "stranger")


async def works(url=None, **options):
    agent = Agent("greeter", model=ScriptedModel("Hello."))
    async with trouper.Worker(agent, url=url, **options), trouper.connect(url, **options) as client:
        return (await (await client.submit("greeter", "x" * 300_000)).result()).output == "Hello."


async def refusal(url=None, raises=BrokerError, **options):
    with pytest.raises(raises) as raised:
        async with trouper.connect(url, **options):
            pass
    message = str(raised.value)
    assert ("hunter2" in message, "\n" in message) == (False, False)
    return message


@asynccontextmanager
async def listener(greeting):
    """Not a broker. It says its greeting, and keeps what it is told."""
    heard = asyncio.Queue()

    async def serve(reader, writer):
        writer.write(greeting)
        heard.put_nowait(await reader.read())
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", heard


async def test_a_token(start_broker, monkeypatch):
    url = start_broker(TOKEN + JETSTREAM).url
    assert await works(url.replace("//", "//hunter%32@"), token="wrong")
    assert "refused the token" in await refusal(token="hunter2x")
    monkeypatch.setenv("NATS_TOKEN", "hunter2")
    assert await works()


async def test_a_user_and_password(start_broker, monkeypatch):
    url = start_broker(USER + JETSTREAM).url
    assert await works(url.replace("//", f"//ann:{quote(PASSWORD, safe='')}@"))
    assert await works(url.replace("//", "//ann@"), password=PASSWORD)
    assert "NATS_USER and NATS_PASSWORD" in await refusal()
    assert "refused the user or the password. Correct NATS_USER" in await refusal(user="ann", password="hunter2")
    monkeypatch.setenv("NATS_TOKEN", "for another broker")
    assert await works(user="ann", password=PASSWORD)
    monkeypatch.setenv("NATS_USER", "ann")
    assert "Only one of NATS_USER and NATS_PASSWORD" in await refusal(raises=UsageError)
    monkeypatch.setenv("NATS_PASSWORD", PASSWORD)
    assert "Both NATS_TOKEN and NATS_USER" in await refusal(raises=UsageError)
    monkeypatch.delenv("NATS_TOKEN")
    assert await works()


async def test_a_credentials_file(start_broker, project, monkeypatch):
    operator, file = Operator(), project / "user.creds"
    start_broker(operator.config() + JETSTREAM)
    assert "needs a credentials file. Set NATS_CREDS" in await refusal()
    monkeypatch.setenv("NATS_CREDS", "user.creds")
    assert f"Cannot read {file}: No such file or directory. Correct NATS_CREDS" in await refusal(raises=UsageError)
    text = operator.credentials()
    for broken in ("", "hunter2", text[: text.index("SEED") + 30], text.partition("\n\n")[2]):
        file.write_text(broken)
        assert "(NATS_CREDS) does not hold a user JWT and a seed" in await refusal(raises=UsageError)
    file.write_text(Operator().credentials())
    assert f"refused the credentials in {file}. Set NATS_CREDS" in await refusal()
    for saved in (text, "\ufeff" + text.replace("\n", "\r\n")):
        file.write_bytes(saved.encode())
        assert await works()
    assert "NATS_CREDS holds a file's contents" in await refusal(creds=text + "hunter2", raises=UsageError)


async def test_a_credentials_file_is_read_again_at_each_reconnect(start_broker, project, caplog, monkeypatch):
    monkeypatch.setattr(connection, "_QUIET_FOR", 0)
    operator, file = Operator(), project / "user.creds"
    broker = start_broker(operator.config() + JETSTREAM)
    file.write_text(operator.credentials())
    async with trouper.connect(creds=file) as client:
        file.write_text("Half writ")
        broker.restart()
        await logged(caplog, "does not hold a user JWT")
        file.write_text(operator.credentials())
        await client.submit("shop", "Hi")


async def test_two_accounts_with_one_namespace_see_nothing_of_each_other(start_broker, serve):
    accounts = {name: {"jetstream": "enabled", "users": [{"user": name, "password": "p"}]} for name in ("a", "b")}
    start_broker(f"accounts: {json.dumps(accounts, indent=1)}\n{JETSTREAM}")
    await serve(Agent("shop", model=ScriptedModel("From a.")), user="a", password="p")
    async with trouper.connect(user="a", password="p") as a, trouper.connect(user="b", password="p") as b:
        waiting = await b.submit("shop", "Hi", id="same")
        done, private = await a.submit("shop", "Hello", id="same"), await a.submit("shop", "Hi", id="private")
        assert [(await each.result()).output for each in (done, private)] == ["From a.", "From a."]
        with pytest.raises(NotFound):
            await b.run(private.id).info()
        assert ([each async for each in b.tap(since="1h", follow=False)], await b.workers()) == ([], [])
        assert ((await waiting.info()).status, await b.backlog()) == ("queued", {"shop": 1})


async def test_tls(start_broker, authority, stranger, caplog):
    broker = start_broker(authority.config() + TOKEN + JETSTREAM)
    secure = broker.url.replace("nats://", "tls://hunter2@")
    assert await works(secure, ca=authority.file)
    assert await works(token="hunter2", ca=authority.file)
    assert "refused the token" in await refusal(token="hunter2x", ca=authority.file)
    for message in (await refusal(secure), await refusal(secure, ca=stranger.file)):
        assert "a certificate that is not trusted (unable to get local issuer certificate). Set NATS_CA" in message
    assert "needs TLS" in await refusal(token="hunter2")
    assert caplog.text == ""


async def test_a_certificate_for_another_name_or_time_is_refused(start_broker, authority):
    start_broker(authority.config("broker.test"))
    assert "a certificate that is not for 127.0.0.1. Use a name in NATS_URL" in await refusal(ca=authority.file)
    start_broker(authority.config(not_after=datetime(2020, 1, 1)))
    assert "certificate has expired" in await refusal(ca=authority.file)


async def test_mutual_tls(start_broker, authority, stranger, project, processes):
    start_broker(authority.config(mutual=True) + JETSTREAM)
    (cert, key), (other_cert, other_key), ca = authority.issue("ann"), stranger.issue("ann"), authority.file
    assert await works(ca=ca, cert=cert, key=key)
    (both := project / "both.pem").write_text(key.read_text() + cert.read_text())
    assert await works(ca=ca, cert=both)
    assert "needs a client certificate. Set NATS_CERT and NATS_KEY" in await refusal(ca=ca)
    assert f"refused the client certificate {other_cert}" in await refusal(ca=ca, cert=other_cert, key=other_key)
    variables = {"NATS_CA": str(ca), "NATS_CERT": str(cert), "NATS_KEY": str(key)}
    await processes.worker("shop.py", **variables)
    assert await processes.trouper("submit", "shop", "Hi", "--wait", **variables) == (0, "Hi after 0 turns\n", "")
    code, _, err = await processes.trouper("ps", NATS_CA=str(ca))
    assert (code, err.count("\n"), "needs a client certificate" in err) == (1, 1, True)


async def test_a_bad_tls_file_is_named_with_its_setting(authority, stranger, project):
    (cert, key), (_, other_key) = authority.issue("ann"), stranger.issue("ann")
    lock = (serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(b"hunter2"))
    private = serialization.load_pem_private_key(key.read_bytes(), None)
    (locked := project / "locked.key").write_bytes(private.private_bytes(serialization.Encoding.PEM, *lock))
    for options, message in (
        ({"ca": "gone"}, "gone: No such file or directory. Correct NATS_CA"),
        ({"ca": project}, "Is a directory. Correct NATS_CA"),
        ({"ca": key}, "(NATS_CA) does not hold a certificate"),
        ({"cert": "gone", "key": key}, "Correct NATS_CERT"),
        ({"cert": cert, "key": "gone"}, "Correct NATS_KEY"),
        ({"cert": key, "key": cert}, "(NATS_CERT) does not hold a certificate"),
        ({"cert": cert}, "Set NATS_KEY to that key's file"),
        ({"cert": cert, "key": other_key}, f"{other_key} does not hold the private key"),
        ({"cert": cert, "key": locked}, "has a passphrase"),
        ({"cert": cert, "key": key.read_text() + "hunter2"}, "NATS_KEY holds a file's contents"),
        ({"key": key}, "NATS_KEY is set without NATS_CERT"),
    ):
        assert message in await refusal(raises=UsageError, **options)


@pytest.mark.parametrize("asked_by", ["scheme", "ca", "cert", "another URL"])
async def test_nothing_is_sent_to_a_server_that_lacks_the_tls_that_was_asked_for(authority, asked_by):
    cert, key = authority.issue("ann")
    async with listener(b'INFO {"auth_required": true, "max_payload": 1048576}\r\n') as (address, heard):
        options = {
            "scheme": {"url": f"tls://{address}"},
            "ca": {"url": address, "ca": authority.file},
            "cert": {"url": address, "cert": cert, "key": key},
            "another URL": {"url": [address, f"tls://127.0.0.1:{free_port()}"]},
        }[asked_by]
        assert "does not offer TLS" in await refusal(token="hunter2", **options)
        assert await heard.get() == b""


async def test_something_that_is_not_a_broker_is_named(monkeypatch):
    async with listener(b"SSH-2.0\r\n") as (address, heard):
        assert "it is not a NATS server" in await refusal(address, token="hunter2")
        assert await heard.get() == b""
    monkeypatch.setattr(dialing, "CONNECT_TIMEOUT", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        silent, dead = (f"nats://127.0.0.1:{port}" for port in (mute.getsockname()[1], free_port()))
        assert f"{silent} (no answer in 0.2 s) or {dead} (Connection refused)" in await refusal([silent, dead])


@pytest.mark.parametrize(
    "url",
    [
        "nats://127.0.0.1:port",
        "http://hunter2@127.0.0.1",
        "nats://ann:hunter2/x@127.0.0.1",
        "nats://hunter2#x@127.0.0.1",
        "nats://hunter2,x@127.0.0.1",
        "nats://ann:hunter2",
        "nats://hunter2@",
        "nats://a..b",
        ",",
    ],
)
def test_a_bad_url_is_refused_without_being_shown(url):
    with pytest.raises(UsageError, match="NATS_URL is not valid") as raised:
        Access(url)
    assert "hunter2" not in str(raised.value)


def test_settings_and_access_show_no_secret():
    urls = ["nats://ann:hunter2@127.0.0.1", "tls://hunter2@[::1]:5", "127.0.0.1:6"]
    settings = Settings.load(url=urls, user="ann", password="hunter2")
    assert "hunter2" not in repr([settings, settings.access, settings.access.servers()])
    assert str(settings.access) == "tls://127.0.0.1:4222,tls://[::1]:5,tls://127.0.0.1:6"


def test_a_path_in_a_file_starts_from_that_file(project, monkeypatch):
    (user := project / "config/trouper").mkdir(parents=True)
    (user / "trouper.toml").write_text('creds = "me.creds"')
    (project / "trouper.toml").write_text('url = ["127.0.0.1:1", "127.0.0.1:2"]\nca = "tls/ca.pem"\nkey = "~/k"')
    monkeypatch.delenv("NATS_URL")
    monkeypatch.setenv("HOME", str(project / "home"))
    monkeypatch.chdir(project / "config")
    assert Settings.load(cert="c").access == Access(
        "127.0.0.1:1,127.0.0.1:2",
        creds=user / "me.creds",
        ca=project / "tls/ca.pem",
        cert=project / "config/c",
        key=project / "home/k",
    )


@pytest.mark.parametrize("replicas", ["0", "6", "many"])
def test_replicas_are_1_to_5(monkeypatch, replicas):
    monkeypatch.setenv("TROUPER_REPLICAS", replicas)
    with pytest.raises(UsageError, match="TROUPER_REPLICAS is not valid"):
        Settings.load()


async def test_the_embedded_broker_and_the_demo_ignore_what_is_meant_for_another_broker(project, processes):
    (project / "trouper.toml").write_text(f'url = "tls://127.0.0.1:{free_port()}"\nca = "gone.pem"\nuser = "ann"')
    assert (await processes.trouper("ps", "--url", "embedded")).code == 0
    assert (await processes.trouper("demo", "--runs", "4", NATS_URL=None)).code == 0


async def test_servers_that_are_down_or_silent_hold_up_no_other(shared_broker, monkeypatch):
    monkeypatch.setattr(dialing, "CONNECT_TIMEOUT", 3600)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        assert await works(f"127.0.0.1:{free_port()}, 127.0.0.1:{mute.getsockname()[1]}, {shared_broker.url}")


async def carries_on_at(broker, link, *, reconnects=1):
    heard = asyncio.Queue()
    await link.subscribe("news", heard.put)
    await until(lambda: link.reconnects == reconnects)
    await link.publish("news", b"Back")
    return ((await heard.get()).data, link.client.server.port) == (b"Back", broker.port)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("tls", [False, True])
async def test_losing_a_server_moves_to_the_next(start_broker, authority, monkeypatch, caplog, fate, tls):
    monkeypatch.setattr(dialing, "PING_INTERVAL", 0.5)
    monkeypatch.setattr(dialing, "_HEAD_START", 3600)
    config = TOKEN + (authority.config() if tls else "")
    first, second = start_broker(config), start_broker(config)
    urls = ",".join(each.url.replace("//", "//hunter2@") for each in (first, second))
    async with Connection(Access(urls, ca=authority.file if tls else None)) as link:
        lost = link.client
        first.process.send_signal(fate)
        for _ in range(20):  # More than the socket holds, so that it could never be closed in good order.
            await link.publish("void", bytes(1_000_000))
        assert await carries_on_at(second, link)
        assert lost.is_closed
    assert ("hunter2" in caplog.text, {each.name for each in caplog.records}) == (False, {"trouper"})


@pytest.mark.parametrize("tls", [False, True])
async def test_servers_that_a_cluster_advertises_are_used_too(start_broker, authority, tls):
    """They are advertised by address, and their certificate is for the name that the user gave."""
    first, second = await start_peers(start_broker, 2, TOKEN + (authority.config("localhost") if tls else ""))
    async with Connection(Access(f"hunter2@localhost:{first.port}", ca=authority.file if tls else None)) as link:
        first.stop()
        assert await carries_on_at(second, link)
        second.restart()
        assert await carries_on_at(second, link, reconnects=2)


async def test_leaving_does_not_wait_for_a_frozen_server(start_broker, authority, monkeypatch):
    monkeypatch.setattr(dialing, "PING_INTERVAL", 3600)
    monkeypatch.setattr(dialing, "_CLOSE_TIMEOUT", 0.1)
    broker = start_broker(authority.config())
    async with Connection(Access(broker.url, ca=authority.file)) as link:
        broker.process.send_signal(signal.SIGSTOP)
        for _ in range(20):
            await link.publish("void", bytes(1_000_000))
    assert link.client.is_closed
