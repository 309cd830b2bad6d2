"""Finding the hooks and wrappers that the debugger does not understand, which rule out a replay or a skip.

A hook on a weight's finished gradient is how an engine takes that gradient away, to reduce it or to apply it. A
library that has one is left to itself. Any other unknown hook may keep state that a second pass would spoil, so it is
run again only if the program ends at the fault.
"""

import functools
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ...agent.contract import Agent
from ...agent.stacks import is_users
from . import private
from .models import Models

_USERS = "the program"
# Replays are tested with these packages' hooks on modules and tensors. The longest match decides.
_UNDERSTOOD = {
    "accelerate": True,
    "keras": True,
    "lightning": True,
    "peft": True,
    "pytorch_lightning": True,
    "tb_debugger_plugin": True,
    "torch": True,
    "torch.distributed": False,
    "torch.distributed.fsdp._fully_shard": True,
    "torch.distributed.tensor": True,
    "transformers": True,
    _USERS: True,
}
_GAP = "{} takes the gradients in hooks of its own. Those that it discards itself are not checked."


class ForeignCode:
    """The survey of the models' hooks. It is made anew for each step that asks, since hooks come and go."""

    def __init__(self, agent: Agent, models: Models) -> None:
        self._agent = agent
        self._models = models
        self._adapted: set[str] = set()  # These engines have an adapter, which sets their hooks aside for a replay.
        self._surveyed: int | None = None
        self.taker = ""  # This library had a hook on a weight's finished gradient at the latest survey.
        self._keeper = ""  # This one had another that is not understood.

    def adapt(self, package: str) -> None:
        self._adapted.add(package)

    def report_gap(self) -> None:
        self._survey()
        if self.taker:
            self._agent.report_gap("foreign", _GAP.format(self.taker))

    def why_no_skip(self) -> str:
        self._survey()
        return self.taker and f"{self.taker} takes the gradients in hooks that the debugger does not know"

    def why_no_replay(self, is_ending: bool) -> str:
        """Return why the step must not run again. If the program `is_ending`, no later step can come to harm."""
        if reason := self.why_no_skip() or self._models.why_never_replayed:
            return reason
        if is_ending:
            return ""
        if wrapper := self._models.stateful_wrapper:
            return f"training goes on, and a second pass could spoil the state of {wrapper}"
        return self._keeper and f"training goes on, and a second pass would run hooks of {self._keeper} again"

    def _survey(self) -> None:
        if self._surveyed == self._agent.moment.step:
            return
        self._surveyed = self._agent.moment.step
        self.taker = self._keeper = ""
        for table, takes_gradients in self._tables():
            for module in map(_module_of, table.values()):
                package = module.partition(".")[0]
                if package in self._adapted:
                    continue
                if takes_gradients and package not in (_USERS, "torch"):
                    self.taker = package
                elif takes_gradients or not _is_understood(module):
                    self._keeper = package

    def _tables(self) -> Iterator[tuple[dict[int, Any], bool]]:
        """Yield each table of hooks, and whether its hooks come once a weight's gradient is complete."""
        for table in private.GLOBAL_MODULE_HOOKS:
            yield table, False
        for module, _ in self._models.layers.items():
            yield from ((table, False) for table in private.hook_tables(module))
        for weight, _ in self._models.weight_names.items():
            if weight.requires_grad and weight.is_leaf:
                before, *after = private.gradient_hook_tables(weight)
                yield before, False
                yield from ((table, True) for table in after)

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Take the adapted engines' hooks away for the block, so that they learn nothing of a replay."""
        with ExitStack() as stack:
            for table, _ in self._tables() if self._adapted else ():
                kept = {key: each for key, each in table.items() if _package_of(each) not in self._adapted}
                if len(kept) < len(table):
                    stack.callback(_refill, table, dict(table))
                    _refill(table, kept)
            yield

    def mend_sharding(self) -> None:
        """Return FSDP to its state between steps, after a replay that ended part of the way."""
        if fsdp := sys.modules.get("torch.distributed.fsdp"):
            for module in private.fsdp_roots(fsdp, (each for each, _ in self._models.layers.items())):
                module.reset_iter_state()


def _refill(table: dict[int, Any], hooks: dict[int, Any]) -> None:
    table.clear()
    table.update(hooks)


def _module_of(hook: Any) -> str:
    """Name the module whose code a hook runs. A function's globals tell, since `functools.wraps` borrows a name."""
    while isinstance(hook, functools.partial):
        hook = hook.func
    function = hook if hasattr(hook, "__code__") else type(hook).__call__
    if not hasattr(function, "__code__"):  # It is built in, as a list's `append` is.
        return str(getattr(hook, "__module__", None) or _USERS)
    return _USERS if is_users(function.__code__.co_filename) else str(function.__globals__.get("__name__"))


def _package_of(hook: Any) -> str:
    return _module_of(hook).partition(".")[0]


def _is_understood(module: str) -> bool:
    while module and module not in _UNDERSTOOD:
        module = module.rpartition(".")[0]
    return _UNDERSTOOD.get(module, False)
