import pytest

from trouper import UsageError
from trouper.runtime.settings import Settings


def test_arguments_beat_the_environment_then_dot_env_then_the_project_then_the_user(project, monkeypatch):
    (user := project / "config/trouper").mkdir(parents=True)
    (user / "trouper.toml").write_text("concurrency = 1\n[models]\n[providers.openai]\n[prices]")
    assert Settings.load().concurrency == 1
    (project / "trouper.toml").write_bytes("\ufeff# Größe\r\nconcurrency = 2\r\n".encode())
    assert Settings.load().concurrency == 2
    (project / ".env").write_text("TROUPER_CONCURRENCY = 3 \n")
    (project / "below").mkdir()
    monkeypatch.chdir(project / "below")
    assert (Settings.load().concurrency, Settings.load().home) == (3, project / ".trouper")
    monkeypatch.setenv("TROUPER_CONCURRENCY", "4")
    assert (Settings.load().concurrency, Settings.load(concurrency=5).concurrency) == (4, 5)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("trouper.toml", b"concurency = 2", r"`concurency` in .*trouper.toml is not valid. The settings are url"),
        ("trouper.toml", b"[provider.x]", r"`provider` in .* is not valid. .*\[providers\]"),
        ("trouper.toml", b"concurrency = ", r"Cannot read .*trouper.toml.*Invalid value"),
        ("trouper.toml", "lease = 2".encode("utf-16"), "TOML in UTF-8"),
        (".env", b"TROUPER_CONCURRENCY=0", "TROUPER_CONCURRENCY is not valid. Input should be greater"),
        (".env", "A=1".encode("utf-16"), r"Cannot read .*\.env.*UTF-8"),
    ],
)
def test_a_bad_setting_is_named_with_its_place(project, file, content, message):
    (project / file).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        Settings.load()
