"""The docs' Python runs, page by page, against a scripted server. Their links and tables stay true."""

import re
from pathlib import Path

import pytest

from tests.support.provider import says
from trouper.actors.kernel.behavior import fact_types
from trouper.runtime.settings import VARIABLES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RUNNER = """
import ast, asyncio, sys
made = eval(compile(open(sys.argv[1]).read(), sys.argv[1], "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT))
made and asyncio.run(made)
"""


@pytest.mark.parametrize(
    "page", [each for each in PAGES if "```python" in each.read_text()], ids=lambda page: page.name
)
async def test_the_python_on_a_page_runs(page, processes, provider, project):
    async def answer(request):
        asked, city = await request.text(), '{"name": "Oslo", "population": 700000}'
        return await says("Hello" if "population" not in asked else f"[{city}]" if "$defs" in asked else city)(request)

    provider.script = [answer] * 20
    (project / "page.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
    finished = await (await processes.python("-c", RUNNER, "page.py", OPENAI_BASE_URL=provider.url)).finished()
    assert (finished.code, re.sub(r".* The key has expired.\n", "", finished.err)) == (0, "")  # A page shows that one.


async def test_the_example_runs_as_a_script_and_as_a_worker(processes):
    example, answer = ROOT / "examples/support.py", (0, "Order 17 has been refunded.\n", "")
    assert await (await processes.python(example)).finished() == answer
    await processes.worker(example)
    assert await processes.trouper("submit", "support", "Refund order 17", "--wait") == answer


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, heading in re.findall(r"\]\((?!https)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / file if file else page).read_text()
        assert not heading or heading in [each.lower().replace(" ", "-") for each in re.findall(r"(?m)^#+ (.*)", text)]


def test_every_event_and_setting_is_documented():
    import trouper.runtime.worker  # noqa: F401 - Defines every kind of event.

    assert [each for each in fact_types() if f"`{each}`" not in (ROOT / "docs/events.md").read_text()] == []
    assert [each for each in VARIABLES.values() if f"`{each}`" not in (ROOT / "docs/commands.md").read_text()] == []
