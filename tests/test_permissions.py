"""Policies only compare paths and URLs: nothing here opens one."""

from pathlib import Path

import pytest
from pydantic import AnyUrl, BaseModel

from tests.support.waiting import reaches
from trouper import Agent, Context, HookEvent, UsageError, permissions, tool
from trouper.actors.hooks.chain import consult
from trouper.actors.hooks.plugin import flattened
from trouper.permissions import Policy, allow, allow_all, always_ask, ask, ask_for_writes, deny
from trouper.testing import ScriptedModel, call

CTX = Context("run", None, "ada", {}, None, None, "key")


def anything(**arguments):
    return "done"


async def verdict(policies, function=anything, /, **arguments):
    event = HookEvent("tool.call.before", CTX, arguments, tool(function).spec)
    ruling = await consult(flattened(policies, "The test"), event)
    assert "failed" not in ruling.reason
    return {None: "allow", "veto": "deny"}.get(ruling.action, ruling.action)


async def by_user(event):
    return "deny" if event.ctx.user == "ada" else None


@pytest.mark.parametrize(
    ("policies", "reading", "writing"),
    [
        ([allow_all], "allow", "allow"),
        ([always_ask, allow_all], "ask", "ask"),
        ([ask_for_writes], "allow", "ask"),
        ([deny("any*"), always_ask], "ask", "deny"),
        ([always_ask, deny("any*")], "ask", "deny"),
        ([Policy(deny("anything"), ask(), allow(), default="allow")], "ask", "deny"),
        ([Policy(allow("look"), default="deny")], "allow", "deny"),
        ([Policy(allow("anything"), default=ask_for_writes)], "allow", "allow"),
        ([Policy(allow("anything"), ask_for_writes, default="deny")], "allow", "ask"),
        ([Policy(by_user, default="allow")], "deny", "deny"),
        ([Policy(lambda event: "allow" if event.tool.read_only else None, default="ask")], "allow", "ask"),
        ([Policy(lambda event: event.veto("No."), default="ask")], "deny", "deny"),
    ],
)
async def test_the_strictest_verdict_wins(policies, reading, writing):
    look = tool(anything, name="look", read_only=True)
    assert (await verdict(policies, look), await verdict(policies)) == (reading, writing)


@pytest.fixture
def tree(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project))
    for each in ("work/deep", "private/inner"):
        (project / each).mkdir(parents=True)
    (project / "work/door").symlink_to(project / "private/inner")
    (project / "shortcut").symlink_to(project / "work")
    return project


async def test_no_spelling_of_a_path_slips_past_a_deny_or_widens_an_allow(tree):
    inside = ["work/a", "./work//deep/../a", "~/work/a", f"{tree}/work/new/a", "shortcut/a", f"file://{tree}/w%6Frk/a"]
    private = ["private", "work/../private/a", "~/private/a", "work/door/a", "work/door/../a", f"/{tree}/private/a"]
    private += ["PRIVATE/a", f"file://{tree}/work/%2e%2e/private/a", "work/a\0"]
    neither = ["workshop/a", "privateer", "..", "", "https://example.com/work"]
    for base in ("{}", "./{}/**", "~/{}/", f"{tree}/{{}}/**"):
        allowing, denying = Policy(allow(path=base.format("work")), default="ask"), deny(path=base.format("private"))
        paths = inside + private + neither
        assert [each for each in paths if await verdict(allowing, path=each) == "allow"] == inside
        assert [each for each in paths if await verdict(denying, path=each) == "deny"] == private


@pytest.mark.parametrize(
    ("pattern", "path", "allows", "denies"),
    [
        ("*.md", "a.md", True, True),
        ("*.md", "work/a.md", False, True),
        (".env", "work/.env", False, True),
        ("work/*", "work/deep/a", False, True),
        ("work/**/*.py", "work/a.py", True, True),
        ("**/*.pem", "../a.pem", False, True),
        ("app/[id]/*", "app/[id]/a", True, True),
        ("shortcut", "work/a", True, True),
    ],
)
async def test_path_patterns(tree, pattern, path, allows, denies):
    assert (await verdict(Policy(allow(path=pattern), default="ask"), path=path) == "allow") == allows
    assert (await verdict(deny(path=pattern), path=path) == "deny") == denies


@pytest.mark.parametrize(
    ("pattern", "url", "allows", "denies"),
    [
        *(
            ("https://example.com/docs", *each)
            for each in [
                ("HTTPS://u:p@Example.COM.:443/x/../%64ocs/./a?q#f", True, True),
                ("https://example.com/docs/a%2Fb", True, True),
                ("https://example.com/docs/../admin", False, False),
                ("https://example.com/docs/%2e%2e/admin", False, False),
                ("https://example.com/docs/..%2fadmin", False, True),
                ("https://example.com/docs2", False, False),
                ("https://example.com//DOCS", False, True),
                ("https://example.com:8443/docs", False, True),
                ("http://example.com/docs", False, True),
                ("example.com/docs", False, True),
                ("https://example.com@other.example/docs", False, False),
                ("https://example.com.other.example/docs", False, False),
                ("https://other.example\\@example.com/docs", False, True),
                ("https://[", False, True),
            ]
        ),
        ("*.example.com", "http://a.b.example.com/x", True, True),
        ("*.example.com", "https://other.example/.example.com", False, False),
        ("bücher.example", "https://xn--bcher-kva.example", True, True),
        ("example.com:*", "http://example.com:81", True, True),
        ("example.com:81", "http://example.com", False, False),
        ("http://*", "https://example.com", False, False),
        ("192.0.2.1", "http://0xc0000201/", True, True),
        ("192.0.2.1", "http://[::ffff:192.0.2.1]/", True, True),
    ],
)
async def test_url_patterns(pattern, url, allows, denies):
    assert (await verdict(Policy(allow(url=pattern), default="ask"), url=url) == "allow") == allows
    assert (await verdict(deny(url=pattern), url=url) == "deny") == denies


class Job(BaseModel):
    into: Path = Path("private/log")
    more: list["Job"] = []


def run(job: Job | None = None, notify: AnyUrl | None = None):
    pass


async def test_places_are_found_by_name_by_format_and_in_defaults(tree):
    guard = [deny(path="./private"), deny(url="example.com")]
    for arguments in (
        {"inputFiles": ["a", "private/a"]},
        {"edits": [{"file_name": "private/a"}]},
        {"files": {"private/a": "Hello"}},
        {"destination": "https://example.com"},
        {"imageURLs": ["example.com"]},
        {"directory": "work/deep", "filename": "../../private/a"},
    ):
        assert await verdict(guard, **arguments) == "deny"
    assert await verdict(guard, text="private/a", profile="private") == "allow"
    assert await verdict(guard, run, job={"into": "a"}) == "allow"
    assert await verdict(guard, run, job={"into": "a", "more": [{}]}) == "deny"
    assert await verdict(guard, run, notify="https://example.com") == "deny"
    assert await verdict(deny(path="private", argument="text"), text="private/a") == "deny"
    assert await verdict(deny(path="private", argument="text"), path="private/a") == "allow"


async def test_an_allow_needs_every_place_to_match(tree):
    policy = Policy(allow(path=["deep", "out"], url="example.com"), default="ask", root="work")
    assert await verdict(policy, source="https://example.com/a", paths=["out/a", f"{tree}/work/deep/a"]) == "allow"
    assert await verdict(policy, source="https://other.example/a", path="out/a") == "ask"
    assert await verdict(policy, paths=["out/a", "a"]) == "ask"
    assert await verdict(policy, text="out/a") == "ask"


async def test_an_agent_goes_by_its_policies_and_none_lifts_a_tools_own_approval(client, serve):
    tools = [tool(anything, name=each, approval=each == "pay") for each in ("pay", "wipe", "send", "note")]
    model = ScriptedModel([call(each.name) for each in tools], lambda asked: str([m.text for m in asked.messages[2:]]))
    policy = Policy(allow(), deny("wipe", reason="Never."), ask("send"), default="deny")
    await serve(Agent("a", model=model, tools=tools, hooks=[permissions.allow_all, policy]))
    started = await client.submit("a", "Go")
    requests = (await reaches(started, "waiting")).approvals.values()
    for each in requests:
        await client.approve(each.id)
    assert sorted(each.tool for each in requests) == ["pay", "send"]
    assert (await started.result()).output == str(["done", "Error: Never.", "done", "done"])


async def test_a_function_that_gives_no_verdict_blocks():
    model = ScriptedModel(call("anything"), lambda asked: asked.messages[-1].text)
    agent = Agent(model=model, tools=[anything], hooks=Policy(lambda event: False, default="allow"))
    assert "not bool" in (await agent.arun("Go")).output


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Policy(default="block"), "cannot take 'block'"),
        (lambda: deny("a, b"), "as a list"),
        (lambda: deny(path=[]), "none empty"),
        (lambda: deny(path="https://example.com"), "as `url`"),
        (lambda: deny(url="example.com?q=1"), "not compared"),
        (lambda: deny(argument="to"), "needs a `path`"),
        (lambda: Agent(hooks=[allow("a")]), "nothing on its own"),
    ],
)
def test_a_bad_policy_is_refused_when_it_is_made(make, message):
    with pytest.raises(UsageError, match=message):
        make()


def save_note(name: str, tags: list[str] | None = None) -> None:
    pass


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: deny("savenote"), "is spelt 'save_note'"),
        (lambda: Policy(default=Policy(ask("Save_Note"), default="allow")), "is spelt 'save_note'"),
        (lambda: deny("save_note", path=".env"), "no path or URL.*name, tags"),
        (lambda: deny("save_note", path=".env", argument="nme"), "no path or URL"),
        (lambda: deny(path="secrets\\keys"), "Put / between"),
        (lambda: Policy(default=deny), "cannot take"),
    ],
)
def test_a_rule_that_could_never_match_is_refused(make, message):
    with pytest.raises(UsageError, match=message):
        Agent(tools=[save_note], hooks=make())


def test_a_rule_may_name_tools_that_only_other_agents_have(caplog):
    Agent(tools=[save_note], hooks=[deny("shell"), deny(path=".env"), deny("save_note", path=".env", argument="name")])
    assert not caplog.text
    Agent(tools=[save_note], hooks=deny("save_notes"))
    assert "Is 'save_note' meant?" in caplog.text
