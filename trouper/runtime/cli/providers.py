"""`trouper providers`, `login` and `logout`."""

import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import wraps
from typing import Annotated, Any

from typer import Argument, Option, prompt

from trouper.errors import TrouperError
from trouper.runtime.cli import output
from trouper.runtime.cli.command import Json, fail

_LONGEST_KEY = 2**14


def _plainly(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def run(**arguments: Any) -> None:
        try:
            command(**arguments)
        except TrouperError as error:
            fail(str(error))

    return run


@_plainly
def providers(as_json: Json = False) -> None:
    """List the providers, which are ready, and the models of the default and the tiers. Nothing is called."""
    from trouper.providers import catalog, config
    from trouper.providers.readiness import readiness
    from trouper.runtime.settings import Settings

    Settings.load()  # A misspelt table would otherwise go unremarked.
    chosen = catalog.chosen_models()
    states = sorted(map(readiness, config.load().providers.values()), key=lambda each: not each.ready)
    if as_json:
        for state in states:
            prefix = f"{state.provider}:"
            own = {role: [each for each in models if each.startswith(prefix)] for role, models in chosen.items()}
            output.say_json(asdict(state) | own)
        return
    rows = ((e.provider, "yes" if e.ready else "no", str(e).removeprefix(f"{e.provider} ")) for e in states)
    output.table(("PROVIDER", "READY", "CREDENTIALS"), rows, if_empty="")
    output.say("")
    output.fields({role: ", ".join(models) or "none" for role, models in chosen.items()})


@_plainly
def login(
    provider: Annotated[str | None, Argument(help="As `trouper providers` lists it.")] = None,
    stray: Annotated[list[str] | None, Argument(hidden=True)] = None,
    model: Annotated[str | None, Option(help="The model for agents that name none.")] = None,
    base_url: Annotated[str | None, Option(help="The only address that this key is sent to.")] = None,
    oauth: Annotated[bool, Option(help="Use the provider's OAuth flow, if trouper.toml gives it one.")] = True,
    browser: Annotated[bool, Option(help="Open the page of an OAuth flow.")] = True,
) -> None:
    """Save a provider's key, from a hidden prompt or standard input, in a file that only you can read."""
    from trouper import environment
    from trouper.providers import access, catalog, config
    from trouper.providers.credentials import logins
    from trouper.providers.credentials.oauth import Client
    from trouper.providers.readiness import readiness

    if stray:
        fail("The key is asked for, or read from standard input. One on the command line stays in your history.")
    if not (provider or sys.stdin.isatty()):
        fail("Name the provider, as in `trouper login openai`.")
    chosen = config.provider_named(provider or prompt(f"Provider ({', '.join(config.load().providers)})", err=True))
    logins.read()  # A broken file is better found before a key is typed.
    variables = environment.variables()
    made, needs_key = access.new_login(chosen, variables, model, base_url)
    if chosen.oauth and oauth:
        made = Client(chosen, variables).log_in(made, lambda url, code: _show(url, code, browser))
    else:
        made = made.model_copy(update={"key": _read_key(chosen.name)})
    if not made.key and (needs_key or not (model or base_url)):
        fail("No key was given, so nothing was saved.")
    with logins.editing() as saved:
        saved.pop(chosen.account, None)  # The last one comes last.
        saved[chosen.account] = made
    output.say(f"Saved in {logins.path()}.")
    if default := catalog.chosen_models()["default"]:
        output.say(f"The default model is {', '.join(default)}.")
    if made.key and (state := readiness(chosen)).source != "login":
        output.note(f"trouper: This login is not in use here. {'What comes first is ' * state.ready}{state}")


def _read_key(provider: str) -> str:
    from trouper.providers.credentials.keys import is_sendable

    if sys.stdin.isatty():
        key = prompt(f"Key for {provider}", default="", show_default=False, hide_input=True, err=True)
    else:
        key = sys.stdin.buffer.read(_LONGEST_KEY + 1).decode("utf-8-sig", errors="replace")
    if len(key) > _LONGEST_KEY or not is_sendable(key := key.strip()) or {*key} & {*" \"'"}:
        fail("That is not a key: one word of ASCII, without quotes. Nothing was saved.")
    return str(key)


def _show(url: str, code: str | None, in_browser: bool) -> None:
    import webbrowser

    output.note(f"Enter the code {code} at {url}" if code else f"Log in at {url}")
    if in_browser and not code and sys.stderr.isatty():
        webbrowser.open(url)


@_plainly
def logout(
    provider: Annotated[str | None, Argument(help="It may be left out if there is only one login.")] = None,
    everything: Annotated[bool, Option("--all", help="Forget every login.")] = False,
) -> None:
    """Forget a saved key. It is not revoked."""
    from trouper.providers import config
    from trouper.providers.credentials import logins

    name = config.load().canonical(provider or "")
    with logins.editing() as saved:
        named = [account for account, each in saved.items() if not name or name in (account, each.provider)]
        if not named or (len(named) > 1 and not everything):
            fail(f"Name one of the logins, or pass --all: {', '.join(saved)}." if saved else "There are no logins.")
        for account in named:
            del saved[account]
    output.say(f"Logged out of {', '.join(named)}.")
