"""The hook that finds the line at which a learning rate's scheduler is stepped."""

from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from ....agent.contract import Agent
from ....agent.stacks import user_stack
from ....schema.catalog import user_line
from ...common.identity import IdentityMap
from ...common.patches import Patches
from .. import private
from ..mode import Mode


def hook_schedulers(agent: Agent, patches: Patches, mode: Mode) -> None:
    """Hook what `step` calls, and not `step` itself, whose warnings name its caller."""
    stepped: IdentityMap[bool] = IdentityMap()

    def rate_computed(original: Callable[..., Any], context: Any, scheduler: Any) -> Any:
        if id(scheduler) not in stepped.entries:
            with agent.error_boundary:
                agent.health.schedule_seen(user_line(user_stack()), False)
                if getattr(scheduler, "last_epoch", 1) > 0:  # Its constructor makes the first call.
                    stepped[scheduler] = True
        return original(context, scheduler)

    def loss_compared(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with agent.error_boundary:
            agent.health.schedule_seen(None, True)
        return original(*args, **kwargs)

    private.hook(patches, private.RateContext, "__init__", rate_computed, mode)
    private.hook(patches, ReduceLROnPlateau, private.PLATEAU_TEST, loss_compared, mode)
