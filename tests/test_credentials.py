"""Logins, OAuth, Vault and AWS. The clients are the real ones, and the servers are scripted but for one Vault."""

import asyncio
import hashlib
import hmac
import logging
import shutil
import sys
import time
import traceback
from base64 import urlsafe_b64encode
from types import SimpleNamespace

import httpx
import pytest
from aiohttp import web

from tests.support.broker import free_port
from tests.support.provider import answers, says
from tests.test_providers import KEY, endpoint, post, trouper
from trouper import Model, UsageError
from trouper.errors import AuthError, TransientError
from trouper.providers.credentials import keys, logins

AWS = """
AWS_ACCESS_KEY_ID=AKIDEXAMPLE
AWS_SECRET_ACCESS_KEY=aws-secret
AWS_SESSION_TOKEN=aws-session
AWS_REGION=eu-west-3
"""


@pytest.fixture
async def server():
    """Answers with its `handle`."""
    server = SimpleNamespace(handle=None)
    runner = web.ServerRunner(web.Server(lambda request: server.handle(request)))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    server.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    yield server
    await runner.cleanup()


@pytest.fixture
def clock(monkeypatch):
    """The time at which a kept key is judged."""
    clock = SimpleNamespace(ahead=0, time=lambda: time.time() + clock.ahead)
    monkeypatch.setattr(keys, "time", clock)
    return clock


async def key_sent(provider, endpoint):
    provider.script = [answers({})]
    await post(endpoint)
    return provider.requests[-1].headers.get("authorization", "").removeprefix("Bearer ")


def refer(project, provider, reference, variables):
    (project / "trouper.toml").write_text(f'[providers.own]\nbase_url = "{provider.url}"\napi_key = "${{{reference}}}"')
    (project / ".env").write_text(variables)
    return endpoint("own:m")


async def test_the_argument_beats_the_environment_then_the_file_then_the_login(provider, project, monkeypatch):
    async def sent(api_key=None):
        return await key_sent(provider, endpoint("openai-responses:m", provider.url, api_key))

    assert await sent() == ""
    assert trouper("login", "openai", stdin="\ufeffsaved\r\n").exit_code == 0
    assert await sent() == "saved"
    (project / "trouper.toml").write_text('[providers.openai]\napi_key = "written"')
    assert await sent() == "written"
    monkeypatch.setenv("OPENAI_API_KEY", "set")
    assert (await sent(), await sent("passed")) == ("set", "passed")
    assert "What comes first is OPENAI_API_KEY" in trouper("login", "openai", stdin="saved").output


async def test_a_login_is_private_and_a_running_model_follows_it(provider, project):
    said = trouper("login", "groq", "--base-url", provider.url, stdin=KEY).output
    assert [each.stat().st_mode & 0o777 for each in (logins.path(), logins.path().parent)] == [0o600, 0o700]
    model, provider.script = Model("groq:m"), [says("One"), answers({}, 401), says("Two")]
    await model.complete("Hi")
    trouper("login", "groq", "--base-url", provider.url, stdin="a-newer-key")
    assert (await model.complete("Hi")).text == "Two"
    assert [each.headers["authorization"][7:] for each in provider.requests] == [KEY, KEY, "a-newer-key"]
    trouper("login", "xai", stdin=KEY)
    assert "Name one of the logins" in trouper("logout").output
    assert (trouper("logout", "xai").exit_code, list(logins.read())) == (0, ["groq"])
    assert KEY not in said + logins.path().read_text()
    logins.path().chmod(0o644)
    assert "chmod 600" in trouper("providers").output


async def test_a_login_and_its_address_stay_together(provider, monkeypatch):
    trouper("login", "openai", "--base-url", "https://gateway.invalid/v1", stdin=KEY)
    assert await key_sent(provider, endpoint("openai:m", provider.url)) == ""
    with pytest.raises(UsageError, match=r"login is for https://gateway\.invalid"):
        endpoint("openai:m", "https://api.openai.com/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "the-vendors-own")
    assert endpoint("openai:m").url.host == "api.openai.com"


@pytest.mark.parametrize(
    ("name", "stdin", "message"),
    [
        ("openai", "", "No key was given"),
        ("openai", f"{KEY}\n{KEY}", "not a key"),
        ("azure", KEY, "Pass --base-url"),
        (KEY, "", "Unknown provider."),
    ],
)
def test_a_bad_login_saves_nothing(name, stdin, message):
    result = trouper("login", name, stdin=stdin)
    assert (result.exit_code, message in result.output, KEY in result.output, logins.read()) == (1, True, False, {})


class Authority:
    """An OAuth server whose refresh tokens work once, and a model that takes only its latest access token."""

    def __init__(self, server, project, flow):
        self.issued, self.polls, self.is_revoked, self.asked = 0, 0, False, {}
        server.handle = self.handle
        (project / "trouper.toml").write_text(f"""
[providers.corp]
base_url = "{server.url}"
key_header = "api-key"
[providers.corp.oauth]
client_id = "cli"
token_url = "{server.url}/token"
{flow}_url = "{server.url}/{flow}"
scopes = ["a", "b"]
""")

    async def handle(self, request):
        form = await request.post()
        if request.path == "/device":
            assert dict(form) == {"client_id": "cli", "scope": "a b"}
            return web.json_response({"device_code": "d", "user_code": "AB-CD", "verification_uri": "u", "interval": 0})
        if request.path == "/authorize":
            self.asked = request.query
            raise web.HTTPFound(f"{self.asked['redirect_uri']}?code=c&state={self.asked['state']}")
        if request.path != "/token":
            is_good = request.headers["authorization"] == f"Bearer access-{self.issued}" and not self.is_revoked
            return web.json_response({}, status=200 if is_good else 401)
        if error := self.objection(form):
            return web.json_response({"error": error, "error_description": str(dict(form))}, status=400)
        self.issued, self.is_revoked = self.issued + 1, False
        tokens = {f"{kind}_token": f"{kind}-{self.issued}" for kind in ("access", "refresh")}
        return web.json_response({**tokens, "expires_in": "3600"})

    def objection(self, form):
        if form["grant_type"] == "refresh_token":
            return form["refresh_token"] != f"refresh-{self.issued}" and "invalid_grant"
        if form["grant_type"] == "authorization_code":
            challenge = urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest()).rstrip(b"=").decode()
            expected = self.asked["code_challenge"], self.asked["redirect_uri"], "c"
            return (challenge, form["redirect_uri"], form["code"]) != expected and "invalid_grant"
        self.polls += 1
        return self.polls < 3 and "authorization_pending"


@pytest.fixture
async def authority(server, project):
    authority = Authority(server, project, "device")
    with pytest.raises(UsageError, match="Run `trouper login corp`"):
        endpoint("corp:m")
    assert "Enter the code AB-CD at u" in (await asyncio.to_thread(trouper, "login", "corp")).output
    return authority


def age_login():
    with logins.editing() as saved:
        saved["corp"] = saved["corp"].model_copy(update={"renew_at": 1})


async def test_a_browser_logs_in_with_pkce_and_a_foreign_state_is_ignored(server, project, processes):
    authority, login = Authority(server, project, "authorize"), await processes.start("login", "corp")
    url = httpx.URL((await login.line("Log in at", err=True)).split()[-1])
    async with httpx.AsyncClient(follow_redirects=True) as browser:
        assert (await browser.get(url.params["redirect_uri"], params={"code": "x", "state": "y"})).status_code == 400
        assert "close this page" in (await browser.get(url)).text
    assert ((await login.finished()).code, await post(endpoint("corp:m")), authority.issued) == (0, 200, 1)


async def test_a_token_is_refreshed_once_before_it_expires_and_once_after_a_401(authority):
    async def many():
        return set(await asyncio.gather(*(post(each) for each in endpoints * 10)))

    assert logins.read()["corp"].renew_at < logins.read()["corp"].expires
    age_login()
    endpoints = [endpoint("corp:m") for _ in range(3)]
    assert (await many(), authority.issued) == ({200}, 2)
    authority.is_revoked = True
    assert (await many(), authority.issued, logins.read()["corp"].refresh_token) == ({200}, 3, "refresh-3")
    assert endpoints[0].redact("access-1 access-2 refresh-2 access-3 refresh-3") == " ".join(["[key]"] * 5)


async def test_processes_share_one_refresh(authority, processes):
    script = """
import asyncio
from trouper.providers import catalog, endpoint
async def main(corp):
    print("ready", flush=True), input()
    await (response := await corp.post("/p", b"{}", {}, None)).aread()
    print(response.status_code)
asyncio.run(main(endpoint.Endpoint(*catalog.find("corp:m"), None, None, {})))
"""
    age_login()
    both = [await processes.python("-c", script) for _ in range(2)]
    await asyncio.gather(*(each.line("ready") for each in both))
    finished = await asyncio.gather(*(each.finished(b"\n") for each in both))
    assert (finished, authority.issued) == ([(0, "200\n", "")] * 2, 2)


async def test_a_refused_refresh_says_to_log_in_and_quotes_no_token(authority):
    authority.issued = 7
    with pytest.raises(AuthError, match=r"invalid_grant.*Run `trouper login corp`") as raised:
        await post(endpoint("corp:m"))
    assert "refresh-1" not in "".join(traceback.format_exception(raised.value))


async def test_a_refresh_token_goes_only_to_the_server_that_issued_it(authority, project):
    (project / "trouper.toml").write_text((project / "trouper.toml").read_text().replace("/token", "/token?other"))
    age_login()
    with pytest.raises(AuthError, match="cannot be refreshed"):
        await post(endpoint("corp:m"))


async def test_a_key_from_vault_is_kept_for_a_time_and_through_a_short_outage(server, provider, project, clock):
    async def vault(request):
        assert (request.path, request.headers["x-vault-token"]) == ("/v1/secret/data/llm", "vault-token")
        reads.append(request)
        body = {"data": {"data": {"openai": f"stored-{len(reads)}"}, "metadata": {}}, "errors": ["vault-token"]}
        return web.json_response(body, status=status)

    server.handle, reads, status = vault, [], 200
    own = refer(project, provider, "vault:secret/llm#openai", f"VAULT_ADDR={server.url}\nVAULT_TOKEN=vault-token")
    provider.script = [answers({})] * 10
    await asyncio.gather(*(post(each) for each in (own, endpoint("own:other")) * 5))
    assert await key_sent(provider, own) == "stored-1"
    own.forget_key()
    assert await key_sent(provider, own) == "stored-2"
    clock.ahead = 301
    assert await key_sent(provider, own) == "stored-3"
    assert own.redact("stored-1 stored-3 vault-token") == "[key] [key] [key]"
    clock.ahead, status = 602, 503
    assert await key_sent(provider, own) == "stored-3"
    clock.ahead = 4000
    with pytest.raises(TransientError, match="secret/llm in Vault") as raised:
        await post(own)
    assert (raised.value.unsent, "vault-token" in "".join(traceback.format_exception(raised.value))) == (True, False)


@pytest.mark.skipif(not shutil.which("vault"), reason="needs the vault command")
async def test_keys_are_read_from_both_engines_of_a_real_vault(provider, project):
    address = f"127.0.0.1:{free_port()}"
    flags = "-dev", "-dev-no-store-token", "-dev-root-token-id=root-token", f"-dev-listen-address={address}"
    vault = await asyncio.create_subprocess_exec("vault", "server", *flags, stdout=-1, stderr=-3)
    try:
        await vault.stdout.readuntil(b"Root Token")
        async with httpx.AsyncClient(base_url=f"http://{address}/v1", headers={"x-vault-token": "root-token"}) as root:
            policy = 'path "secret/data/*" { capabilities = ["read"] }\npath "old/llm" { capabilities = ["read"] }'
            for path, body in {
                "sys/mounts/old": {"type": "kv"},
                "old/llm": {"only": "from-v1"},
                "secret/data/llm": {"data": {"openai": "from-v2", "groq": "other"}},
                "sys/policy/reader": {"policy": policy},
                "auth/token/create": {"id": "reader", "policies": ["reader"]},
            }.items():
                (await root.post(path, json=body)).raise_for_status()

        async def read(path):
            own = refer(project, provider, f"vault:{path}", f"VAULT_ADDR=http://{address}\nVAULT_TOKEN=reader")
            return await key_sent(provider, own)

        paths = "secret/llm#openai", "secret/data/llm#openai", "old/llm"
        assert [await read(each) for each in paths] == ["from-v2", "from-v2", "from-v1"]
        for path, message in {"secret/llm": "groq, openai", "secret/no": "There is no", "old/no": "denied"}.items():
            with pytest.raises(AuthError, match=message):
                await read(path)
    finally:
        vault.kill()
        await vault.communicate()


def test_a_store_without_its_address_or_its_extra_is_refused_at_once(provider, project, monkeypatch):
    with pytest.raises(UsageError, match="Set VAULT_ADDR"):
        refer(project, provider, "vault:secret/llm", "")
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(UsageError, match=r"pip install 'trouper\[aws\]'"):
        refer(project, provider, "aws:llm", AWS)


async def test_a_key_comes_from_secrets_manager_and_stays_out_of_debug_logs(server, provider, project, caplog):
    async def manager(request):
        assert "/eu-west-3/secretsmanager/" in request.headers["authorization"]
        status, body = stored[(await request.json())["SecretId"]]
        return web.json_response(body, status=status)

    async def read(name):
        return await key_sent(provider, refer(project, provider, f"aws:{name}", f"{AWS}AWS_ENDPOINT_URL={server.url}"))

    caplog.set_level(logging.DEBUG)
    server.handle = manager
    stored = {
        "prod/llm": (200, {"SecretString": f'{{"openai": "{KEY}", "groq": "other"}}'}),
        "plain": (200, {"SecretString": f"{KEY}\n"}),
        "missing": (400, {"__type": "ResourceNotFoundException"}),
        "busy": (400, {"__type": "ThrottlingException"}),
    }
    assert (await read("prod/llm#openai"), await read("plain")) == (KEY, KEY)
    for name, kind in (("missing", AuthError), ("busy", TransientError)):
        with pytest.raises(kind, match=f"{name} in AWS Secrets Manager"):
            await read(name)
    assert "botocore" in caplog.text
    assert [each for each in (KEY, "aws-secret", "aws-session") if each in caplog.text] == []


def signature(request, secret):
    """Signature Version 4, from its specification."""
    moment, names = request.headers["x-amz-date"], ["host", "x-amz-date", "x-amz-security-token"]
    lines = [f"{name}:{request.headers[name]}" for name in names]
    path, body = request.raw_path.replace("%", "%25"), hashlib.sha256(b"{}").hexdigest()
    canonical = "\n".join(["POST", path, "", *lines, "", ";".join(names), body])
    scope = [moment[:8], "eu-west-3", "bedrock", "aws4_request"]
    text = "\n".join(["AWS4-HMAC-SHA256", moment, "/".join(scope), hashlib.sha256(canonical.encode()).hexdigest()])
    key = f"AWS4{secret}".encode()
    for part in (*scope, text):
        key = hmac.digest(key, part.encode(), "sha256")
    return f"{'/'.join(scope)}, SignedHeaders={';'.join(names)}, Signature={key.hex()}"


async def test_bedrock_is_signed_with_a_profile_that_is_read_again_after_a_refusal(provider, project, caplog):
    caplog.set_level(logging.DEBUG)
    (project / ".env").write_text("AWS_PROFILE=work")
    (project / "aws_config_file").write_text("[profile work]\nregion = eu-west-3")
    bedrock, path = endpoint("bedrock:m", provider.origin), "/model/arn%3Aaws%3Aprofile%2Fnova-v1%3A0/converse"
    for turn in "12":
        (project / "aws_shared_credentials_file").write_text(
            f"[work]\naws_access_key_id=AKID{turn}\naws_secret_access_key=secret-{turn}\naws_session_token=session-{turn}"
        )
        provider.script = [answers({}, 403)]
        await post(bedrock, path)
        bedrock.forget_key()
        request = provider.requests[-1]
        expected = f"AWS4-HMAC-SHA256 Credential=AKID{turn}/{signature(request, f'secret-{turn}')}"
        assert (request.raw_path, request.headers["authorization"]) == (path, expected)
    assert bedrock.redact("secret-1 session-1 session-2") == "[key] [key] [key]"
    assert "session-1" not in caplog.text


async def test_a_key_in_one_requests_headers_is_redacted_too(provider):
    own, provider.script = endpoint("openai:m", provider.url, "other-key"), [answers({})]
    await post(own, Authorization=f"Bearer {KEY}")
    assert (provider.requests[0].headers.getall("authorization"), own.redact(KEY)) == ([f"Bearer {KEY}"], "[key]")
