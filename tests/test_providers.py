"""The catalog, `trouper.toml` and `trouper providers`. Requests go only to a scripted server on loopback."""

import json
import os
import pickle

import pytest
from genai_prices import Usage, calc_price
from typer.testing import CliRunner

from tests.support.provider import answers, says
from trouper import Model, UsageError, environment
from trouper.providers import catalog, config
from trouper.providers.endpoint import Endpoint
from trouper.runtime import doctor
from trouper.runtime.cli import app

KEY = "sk-a-secret-that-must-not-leak"
AZURE = "https://r.openai.azure.com"
GATEWAY = """
[providers.gateway]
base_url = "${GATEWAY_URL}"
api_key = "${GATEWAY_KEY}"
headers = { X-Team = "${TEAM}" }
tiers = ["big", "usual", "small"]
"""


def endpoint(name, base_url=None, api_key=None):
    return Endpoint(*catalog.find(name), base_url, api_key, {})


async def post(endpoint, path="/p", **headers):
    response = await endpoint.post(path, b"{}", headers, None)
    await response.aread()
    return response.status_code


def trouper(*arguments, stdin=None):
    return CliRunner().invoke(app, arguments, input=stdin)


@pytest.mark.parametrize("name", config.built_in())
async def test_each_provider_is_sent_its_own_key_in_its_own_header(name, provider, project):
    every = {variable for each in config.built_in().values() for variable in each.key_variables}
    (project / ".env").write_text("".join(f"{each}=key-of-{each}\n" for each in every))
    provider.script = [answers({})]
    await post(endpoint(f"{name}:m", provider.origin))
    headers, key = provider.requests[0].headers, f"key-of-{config.built_in()[name].key_variables[0]}"
    header = {"anthropic": "x-api-key", "gemini": "x-goog-api-key", "azure": "api-key"}.get(name)
    sent = {name.lower(): value for name, value in headers.items() if "key-of" in value}
    assert sent == ({header: key} if header else {"authorization": f"Bearer {key}"})


def test_every_tier_has_a_price_where_the_table_has_its_provider():
    assert {len(each.tiers) for each in config.built_in().values()} == {3}
    for provider in config.built_in().values():
        for model in provider.tiers if provider.priced_as else ():
            assert calc_price(Usage(input_tokens=9), model, provider_id=provider.priced_as).total_price > 0


@pytest.mark.parametrize(
    ("name", "variables", "url"),
    [
        ("moonshot", "", "https://api.moonshot.ai/v1"),
        ("openai", "OPENAI_BASE_URL=http://h:1/v1/chat/completions", "http://h:1/v1"),
        ("groq", "GROQ_BASE_URL=https://api.groq.com", "https://api.groq.com/openai/v1"),
        ("anthropic", "ANTHROPIC_BASE_URL=https://h/a/v1/", "https://h/a"),
        ("gemini", "GOOGLE_GEMINI_BASE_URL=https://h/", "https://h/v1beta"),
        ("gemini", "GOOGLE_GEMINI_BASE_URL=https://h/v1alpha", "https://h/v1alpha"),
        ("cohere", "CO_API_URL=https://h", "https://h/v2"),
        ("cohere", "", "https://api.cohere.com/v2"),
        ("azure", f"AZURE_OPENAI_ENDPOINT={AZURE}/", f"{AZURE}/openai/v1"),
        ("azure", f"AZURE_OPENAI_ENDPOINT={AZURE}/openai/v1/ OPENAI_API_VERSION=preview", f"{AZURE}/openai/v1"),
        (
            "azure",
            f"AZURE_OPENAI_ENDPOINT={AZURE} OPENAI_API_VERSION=2024-10-21",
            f"{AZURE}/openai/deployments/m?api-version=2024-10-21",
        ),
        (
            "azure",
            f"AZURE_OPENAI_ENDPOINT={AZURE}/openai/deployments/other/chat/completions?api-version=2024-02-01",
            f"{AZURE}/openai/deployments/m?api-version=2024-02-01",
        ),
        ("bedrock", "AWS_REGION=eu-west-3", "https://bedrock-runtime.eu-west-3.amazonaws.com"),
        ("bedrock", "AWS_PROFILE=work", "https://bedrock-runtime.ap-south-1.amazonaws.com"),
        ("ollama", "", "http://localhost:11434/v1"),
        ("ollama", "OLLAMA_HOST=0.0.0.0", "http://127.0.0.1:11434/v1"),
        ("ollama", "OLLAMA_HOST=:8080", "http://127.0.0.1:8080/v1"),
        ("ollama", "OLLAMA_HOST=::", "http://[::1]:11434/v1"),
        ("ollama", "OLLAMA_HOST=box:1/", "http://box:1/v1"),
        ("ollama", "OLLAMA_HOST=https://box/v1", "https://box/v1"),
        ("ollama", "OLLAMA_HOST=ollama.com", "https://ollama.com/v1"),
    ],
)
def test_an_address_is_understood_as_people_write_it(project, name, variables, url):
    (project / "aws_config_file").write_text("[default]\nregion=us-east-1\n[profile work]\nregion = ap-south-1\n")
    (project / ".env").write_text(variables.replace(" ", "\n"))
    assert str(endpoint(f"{name}:m", api_key=KEY).url) == url


@pytest.mark.parametrize(
    ("name", "variables", "message"),
    [
        ("claude-opus-9", "", "such as 'anthropic:claude-opus-9'"),
        ("groq/llama", "", "such as 'groq:llama'"),
        ("anthropic", "", "such as 'anthropic:claude-"),
        ("antropic:m", "", "Did you mean 'anthropic'"),
        ("google:m", "", "Did you mean 'gemini'"),
        ("groq:m", f"OPENAI_API_KEY={KEY}", "Set GROQ_API_KEY .* `trouper login groq`"),
        ("azure:m", f"AZURE_OPENAI_API_KEY={KEY}", "Set AZURE_OPENAI_ENDPOINT"),
        ("azure:m", f"AZURE_OPENAI_ENDPOINT={AZURE}", "Set AZURE_OPENAI_API_KEY"),
        ("bedrock:m", f"AWS_BEARER_TOKEN_BEDROCK={KEY}", "Set AWS_REGION"),
        ("bedrock:m", "AWS_REGION=us-east-1", "Set AWS_BEARER_TOKEN_BEDROCK"),
        ("openai:m", f"OPENAI_BASE_URL={KEY}", "https://HOST/v1. Check OPENAI_BASE_URL"),
        ("openai:m", f"OPENAI_API_KEY={KEY}…", "foreign character.*Check OPENAI_API_KEY"),
        ("gateway:m", "GATEWAY_URL=http://h", r"`providers.gateway.api_key` in .*trouper.toml refers to GATEWAY_KEY"),
    ],
)
def test_what_is_missing_or_mistyped_is_named(project, name, variables, message):
    (project / "trouper.toml").write_text(GATEWAY)
    (project / ".env").write_text(variables)
    with pytest.raises(UsageError, match=message) as raised:
        Model(name).check()
    assert KEY not in str(raised.value)


async def test_a_provider_is_added_by_the_user_and_adjusted_by_the_project(provider, project):
    (project / "config/trouper").mkdir(parents=True)
    (project / "config/trouper/trouper.toml").write_text(GATEWAY)
    (project / "trouper.toml").write_text(
        '[providers.Gateway]\nheaders.X-App = "shop"\ndialect.cap_field = "max_completion_tokens"'
    )
    model = Model("gateway:m", max_tokens=5)  # Its variables are not needed yet.
    (project / ".env").write_text(f"GATEWAY_URL={provider.url}\nGATEWAY_KEY={KEY}\nTEAM=red\nOPENAI_API_KEY=other")
    provider.script = [says("Hello")]
    assert (await model.complete("Hi")).text == "Hello"
    assert list(map(provider.requests[0].headers.get, ("authorization", "x-team", "x-app"))) == [
        f"Bearer {KEY}",
        "red",
        "shop",
    ]
    assert catalog.find("gateway:m")[0].dialect.cap_field == "max_completion_tokens"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f'[providers.openai]\napikey = "{KEY}"', "`providers.openai.apikey` in .*toml .* keys there are .*api_key"),
        (f'[providers.openai]\napi_key = ["{KEY}"]', "`providers.openai.api_key` .* valid string"),
        (f'[providers.openai]\napi_key = "${{{KEY}}}"', "Write a reference as"),
        ('[providers.openai]\napi_key = "$MY_KEY"', "Write a reference as"),
        ('[providers.openai]\nprotocol = "openai"', "'openai-chat'"),
        ('[providers.openai]\ntiers = ["a", "b"]', "three models"),
        ('[providers.openai.oauth]\nclient_id = "a"\ntoken_url = "b"', "either device_url or authorize_url"),
        (f'[providers.antropic]\napi_key = "{KEY}"', "needs a base_url. Did you mean 'anthropic'"),
        (f'[providers]\nopenai = "{KEY}"', r"headed \[providers.NAME\]"),
        (f"[providers.openai]\napi_key = {KEY}", "must be TOML"),
        ('[models]\ntier4 = "a:b"', "`models.tier4` .* default, tier1"),
        ('[models]\ndefault = "gpt-4o"', "`models.default` in .* such as 'openai:gpt-4o'"),
        ('[prices."a:b"]\ninput = 1', '`prices."a:b".output` .* required'),
        ('[prices."a:b"]\ninput = -1\noutput = 1', "greater than or equal to 0"),
        ('[prices."a:b"]\ninput = inf\noutput = 1', "finite"),
        ('[prices."a:b"]\ninput = true\noutput = 1', "valid number"),
    ],
)
def test_a_bad_table_is_named_without_its_values(project, text, message):
    (project / "trouper.toml").write_text(text)
    with pytest.raises(UsageError, match=message) as raised:
        catalog.default_models()
    assert KEY not in str(raised.value)


def test_the_exact_price_beats_the_longest_glob(project):
    prices = {"*": 1, "moonshot:k*": 2, "kimi:k*-fast": 3, "kimi:k2-fast": 0}
    assert catalog.user_price("kimi:k2") is None
    (project / "trouper.toml").write_text("".join(f'[prices."{k}"]\ninput={v}\noutput=9\n' for k, v in prices.items()))
    names = ("other:m", "kimi:k2", "moonshot:k3-fast", "moonshot:k2-fast")
    assert list(map(catalog.user_price, names)) == [{"input": each, "output": 9} for each in prices.values()]


def test_the_default_follows_the_strongest_hint(project, monkeypatch):
    def chosen():
        return [
            [each.partition(":")[0] for each in f] for f in (catalog.default_models(), catalog.tier_models("tier3"))
        ]

    with pytest.raises(UsageError, match="trouper login"):
        catalog.default_models()
    assert catalog.tier_models("tier1") == []
    (project / "aws_shared_credentials_file").write_text("[default]\naws_access_key_id=a\nregion=us-east-1")
    monkeypatch.setenv("HF_TOKEN", KEY)
    assert chosen() == [["bedrock"], ["bedrock", "huggingface"]]
    monkeypatch.setenv("OLLAMA_HOST", "box")
    assert chosen() == [["ollama"], ["ollama"]]
    monkeypatch.setenv("GROQ_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert chosen() == [["openai"], ["openai", "groq"]]
    trouper("login", "xai", stdin=KEY)
    trouper("login", "moonshot", "--model", "kimi:mine", stdin=KEY)
    assert (catalog.default_models(), chosen()[1]) == (["kimi:mine"], ["kimi", "xai", "openai", "groq"])
    (project / "trouper.toml").write_text('[models]\ndefault = "tier3"\ntier3 = ["glm:a", "moonshot:b"]')
    assert chosen() == [["tier3"], ["glm", "kimi"]]
    monkeypatch.setenv("TROUPER_MODEL", "qwen:a")
    monkeypatch.setenv("TIER3_MODELS", " xai:a , ollama:b:7b,")
    assert (catalog.default_models(), catalog.tier_models("tier3")) == (["qwen:a"], ["xai:a", "ollama:b:7b"])


def test_the_listing_and_the_doctor_name_sources_and_no_keys(project, monkeypatch):
    monkeypatch.setenv("GROQ_API_KEY", KEY)
    monkeypatch.setenv("TIER1_MODELS", "xai:m")
    (project / "trouper.toml").write_text(f'[providers.own]\nbase_url = "https://h?k={KEY}"\napi_key = "{KEY}"')
    table, lines = trouper("providers").output, trouper("providers", "--json").output
    rows = {each["provider"]: each for each in map(json.loads, lines.splitlines())}
    assert [name for name, each in rows.items() if each["ready"]] == ["own", "groq", "ollama"]
    assert (rows["groq"]["source"], rows["groq"]["default"]) == ("GROQ_API_KEY", catalog.default_models())
    assert "tier1     xai:m" in table
    findings = list(doctor._keys([]))
    assert [(each.level, each.text.split()[0]) for each in findings[1:]] == [("ok", "groq"), ("warn", "xai")]
    own = catalog.find("own:m")[0]
    assert KEY not in f"{table}{lines}{findings}{own}{config.load()}{environment.config_files()}{pickle.dumps(own)}"
    assert pickle.loads(pickle.dumps(own)) == own
    with pytest.raises(UsageError, match="holds its key"):
        pickle.dumps(endpoint("own:m"))


def test_a_tools_process_gets_general_credentials_only_while_no_model_uses_them(project, monkeypatch):
    def kept():
        return {name for name, value in environment.without_secrets().items() if value and name in names}

    (project / "trouper.toml").write_text(GATEWAY)
    general = {"HF_TOKEN", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"}
    names = {*general, "SEARCH_API_KEY", "CO_API_KEY", "AWS_BEARER_TOKEN_BEDROCK", "GATEWAY_KEY", "VAULT_TOKEN"}
    for name in names:
        monkeypatch.setenv(name, os.urandom(8).hex())
    catalog.default_models()
    assert kept() == {*general, "SEARCH_API_KEY"}
    monkeypatch.delenv("AWS_BEARER_TOKEN_BEDROCK")
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    for name in ("huggingface:m", "bedrock:m"):
        endpoint(name)
    assert kept() == {"SEARCH_API_KEY"}
