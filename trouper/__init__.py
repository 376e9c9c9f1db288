"""Trouper runs LLM agents as durable actors on NATS."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trouper.actors.agent.instructions import project_instructions
    from trouper.actors.agent.spec import Limits
    from trouper.actors.budgets.budget import Budget, RateLimit
    from trouper.actors.custom.actor import Actor, ActorContext, handler
    from trouper.actors.hooks.hook import Hook, HookEvent, hook
    from trouper.actors.hooks.plugin import Plugin
    from trouper.actors.kernel.dead import DeadLetter
    from trouper.actors.plugins.hook_files import load_hooks
    from trouper.actors.plugins.plans import PlanMode
    from trouper.actors.plugins.skills import Skill
    from trouper.actors.plugins.todo import Plan
    from trouper.actors.runs.result import Result, RunFailed, RunWaiting
    from trouper.actors.subscriptions import subscribe
    from trouper.actors.supervisor.spec import Supervisor
    from trouper.actors.tools.context import Context
    from trouper.actors.tools.person import ask_person
    from trouper.actors.tools.tool import Tool, tool
    from trouper.actors.tools.toolset import Toolset, remote
    from trouper.actors.workflow.context import StepFailed, WorkflowContext
    from trouper.actors.workflow.spec import Workflow, workflow
    from trouper.bus.events import Event
    from trouper.errors import (
        ActorError,
        BrokerError,
        Conflict,
        ModelError,
        NotFound,
        StoreFull,
        TooLarge,
        TrouperError,
        Unreadable,
        UsageError,
    )
    from trouper.providers.base import LanguageModel
    from trouper.providers.messages import Attachment, Usage
    from trouper.providers.model import Model
    from trouper.providers.prices import Price
    from trouper.providers.routing import Router
    from trouper.runtime.agent import Agent
    from trouper.runtime.client import Client
    from trouper.runtime.connecting import SyncClient, connect
    from trouper.runtime.groups import Group
    from trouper.runtime.mapping import Item
    from trouper.runtime.run import Run
    from trouper.runtime.sessions.listing import SessionInfo
    from trouper.runtime.sessions.session import Session
    from trouper.runtime.summary import RunInfo
    from trouper.runtime.worker import Worker

__all__ = [
    "Actor",
    "ActorContext",
    "ActorError",
    "Agent",
    "Attachment",
    "BrokerError",
    "Budget",
    "Client",
    "Conflict",
    "Context",
    "DeadLetter",
    "Event",
    "Group",
    "Hook",
    "HookEvent",
    "Item",
    "LanguageModel",
    "Limits",
    "Model",
    "ModelError",
    "NotFound",
    "Plan",
    "PlanMode",
    "Plugin",
    "Price",
    "RateLimit",
    "Result",
    "Router",
    "Run",
    "RunFailed",
    "RunInfo",
    "RunWaiting",
    "Session",
    "SessionInfo",
    "Skill",
    "StepFailed",
    "StoreFull",
    "Supervisor",
    "SyncClient",
    "TooLarge",
    "Tool",
    "Toolset",
    "TrouperError",
    "Unreadable",
    "Usage",
    "UsageError",
    "Worker",
    "Workflow",
    "WorkflowContext",
    "ask_person",
    "connect",
    "handler",
    "hook",
    "load_hooks",
    "project_instructions",
    "remote",
    "subscribe",
    "tool",
    "workflow",
]

# Each name is imported on first use, so that `trouper --help` need not load the runtime.
_HOMES = {
    "actors.agent.spec": ("Limits",),
    "actors.budgets.budget": ("Budget", "RateLimit"),
    "actors.hooks.hook": ("Hook", "HookEvent", "hook"),
    "actors.hooks.plugin": ("Plugin",),
    "actors.agent.instructions": ("project_instructions",),
    "actors.plugins.plans": ("PlanMode",),
    "actors.plugins.skills": ("Skill",),
    "actors.plugins.todo": ("Plan",),
    "actors.plugins.hook_files": ("load_hooks",),
    "actors.kernel.dead": ("DeadLetter",),
    "actors.subscriptions": ("subscribe",),
    "actors.supervisor.spec": ("Supervisor",),
    "actors.runs.result": ("Result", "RunFailed", "RunWaiting"),
    "actors.custom.actor": ("Actor", "ActorContext", "handler"),
    "actors.tools.context": ("Context",),
    "actors.tools.person": ("ask_person",),
    "actors.tools.tool": ("Tool", "tool"),
    "actors.tools.toolset": ("Toolset", "remote"),
    "actors.workflow.context": ("StepFailed", "WorkflowContext"),
    "actors.workflow.spec": ("Workflow", "workflow"),
    "bus.events": ("Event",),
    "errors": (
        "ActorError",
        "BrokerError",
        "Conflict",
        "ModelError",
        "NotFound",
        "StoreFull",
        "TooLarge",
        "TrouperError",
        "Unreadable",
        "UsageError",
    ),
    "providers.messages": ("Attachment", "Usage"),
    "providers.base": ("LanguageModel",),
    "providers.model": ("Model",),
    "providers.prices": ("Price",),
    "providers.routing": ("Router",),
    "runtime.agent": ("Agent",),
    "runtime.client": ("Client",),
    "runtime.connecting": ("SyncClient", "connect"),
    "runtime.groups": ("Group",),
    "runtime.mapping": ("Item",),
    "runtime.run": ("Run",),
    "runtime.sessions.listing": ("SessionInfo",),
    "runtime.sessions.session": ("Session",),
    "runtime.summary": ("RunInfo",),
    "runtime.worker": ("Worker",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return globals().setdefault(name, getattr(import_module(f"trouper.{home}"), name))
        raise AttributeError(f"module 'trouper' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
