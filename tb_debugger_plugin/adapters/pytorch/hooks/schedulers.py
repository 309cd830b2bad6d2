"""The hook that finds the line at which a learning rate's scheduler is stepped."""

from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ....agent.contract import Agent
from ....agent.stacks import user_stack
from ....schema.catalog import user_line
from ...common.identity import IdentityMap, with_subclasses
from ...common.patches import Patches
from .. import private
from ..mode import Mode


def hook_schedulers(agent: Agent, patches: Patches, mode: Mode) -> None:
    stepped: IdentityMap[bool] = IdentityMap()

    def step(original: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        if id(scheduler) not in stepped.entries:
            with agent.error_boundary:
                agent.health.schedule_seen(user_line(user_stack()), isinstance(scheduler, ReduceLROnPlateau))
                if getattr(scheduler, "last_epoch", 0) >= 0:  # Its constructor makes the first call.
                    stepped[scheduler] = True
        return original(scheduler, *args, **kwargs)

    for kind in with_subclasses(LRScheduler):
        if "step" in vars(kind):
            private.hook(patches, kind, "step", step, mode)
