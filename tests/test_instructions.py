"""A project's instruction files."""

import pytest

from trouper import Agent, UsageError
from trouper.actors.agent.instructions import project_instructions
from trouper.environment import user_folder
from trouper.testing import ScriptedModel


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(text.encode() if isinstance(text, str) else text)


async def test_files_are_read_from_the_user_down_to_here_and_only_if_asked_for(project, monkeypatch):
    write(user_folder() / "AGENTS.md", "Mine.")
    write(project / "AGENTS.md", "Above the project.")
    write(project / "app/trouper.toml", "")
    write(project / "app/AGENTS.md", "\ufeffÀ la racine.\r\nMerci. \r\n")
    (project / "app/AGENT.md").symlink_to("AGENTS.md")
    write(project / "app/src/AGENT.md", " \n")
    write(project / "app/src/.agent/rules.md", "Nearest.")
    write(project / "app/src/deeper/AGENTS.md", "Below.")
    monkeypatch.chdir(project / "app/src")
    agent = Agent(model=ScriptedModel(lambda asked: asked.instructions), instructions="Be brief.")
    assert (await agent.arun("Go")).output == "Be brief."
    assert (await agent.replace(instructions=[project_instructions()]).arun("Go")).output.split("\n\n")[1:] == [
        *("# Instructions from the user's AGENTS.md", "Mine."),
        *("# Instructions from AGENTS.md", "À la racine.\nMerci."),
        *("# Instructions from src/.agent/rules.md", "Nearest."),
    ]


def test_no_files_add_nothing():
    assert project_instructions() == ""


@pytest.mark.parametrize(
    ("content", "cause"), [(b"x" * 300_000, "over the limit"), ("é".encode("utf-16"), "not UTF-8")], ids=["big", "wide"]
)
def test_a_bad_file_is_named(project, content, cause):
    write(project / "AGENTS.md", content)
    with pytest.raises(UsageError, match=f"AGENTS.md .*{cause}"):
        project_instructions()


@pytest.mark.parametrize("target", ["../private.md", ".env"])
def test_a_link_cannot_put_a_private_file_in_the_prompt(project, monkeypatch, target):
    write(project / "app/trouper.toml", "")
    write(project / "app" / target, "hush")
    (project / "app/AGENTS.md").symlink_to(target)
    monkeypatch.chdir(project / "app")
    with pytest.raises(UsageError, match="not a Markdown file in the project"):
        project_instructions()
