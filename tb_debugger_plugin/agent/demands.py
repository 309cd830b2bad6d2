"""The owner of the orders and of the demand that follows from them."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import structs

from ..schema.control import Breakpoint, Orders, Plan
from ..schema.decisions import STEPS_TO_LIST, Decider
from ..schema.origin import FaultKind
from . import log
from .demand import Demand, demand_for, demand_for_observer
from .faults.options import OF_UPDATES
from .health.sampler import HealthSampler
from .live import LiveCapture
from .observer import Observer
from .program import Program
from .steps import Phase

_STEPS_NEAR_STOP = 2


class Demands:
    """Works out the `current` demand. Its methods may be called from any thread, and hook or unhook nothing."""

    def __init__(self, program: Program, live: LiveCapture, health: HealthSampler, observer: Observer | None) -> None:
        self._program = program
        self._live = live
        self._health = health
        self._observer = observer
        self._lock = threading.RLock()
        self._hits: Counter[Breakpoint] = Counter()
        self._steps_to_list = 0 if program.setup.only_checks else STEPS_TO_LIST
        self._steps_near_stop = 0  # For so many more steps, a stop at a line counts as expected.
        self.insisted: frozenset[FaultKind] = frozenset()  # A `tbdbg.check` block stops at these, whatever the orders.
        self.orders = _breaking_on(Orders(Plan("continue")), program.setup.options.break_on)
        self.current = Demand(Decider(self.orders, program.publisher.catalog, self._hits, short_names=True))
        self.obey(self.orders)

    def obey(self, orders: Orders) -> None:
        with self._lock:
            self.orders = orders
            catalog = self._program.publisher.catalog
            self.refresh(Decider(_breaking_on(orders, self.insisted), catalog, self._hits, short_names=True))

    @contextmanager
    def insisting_on(self, kinds: frozenset[FaultKind]) -> Iterator[None]:
        outer, self.insisted = self.insisted, self.insisted | kinds
        self.obey(self.orders)
        try:
            yield
        finally:
            self.insisted = outer
            self.obey(self.orders)

    def model_added(self) -> None:
        """Have the next steps list the tensors anew, unless nobody will ever look at them."""
        if not self._program.setup.only_checks:
            self._steps_to_list = STEPS_TO_LIST + (self._program.steps.phase is Phase.UPDATED)
        self.refresh()

    def stop_ended(self) -> None:
        self._steps_near_stop = _STEPS_NEAR_STOP if self.current.decider.follows_lines else 0
        self.refresh()

    def step_ended(self) -> None:
        self._steps_to_list = max(0, self._steps_to_list - 1)
        self._steps_near_stop = max(0, self._steps_near_stop - 1)

    def refresh(self, decider: Decider | None = None) -> None:
        """Replace the demand, because the step or what the views want of it has changed."""
        with self._lock:
            earlier = self.current
            self.current = self._demand(decider or earlier.decider)
            if log.is_on and (text := self.current.summary()) != earlier.summary():
                log.note("demand", text)

    def _demand(self, decider: Decider) -> Demand:
        if self._observer:
            return demand_for_observer(decider, self._observer.wants_tensors)
        steps, health = self._program.steps, self._health
        return demand_for(
            decider,
            steps.moment.step,
            evaluating=steps.is_evaluating,
            connected=self._program.setup.shows_faults,
            listing=self._steps_to_list > 0 or (health.is_sampling and health.is_first),
            live=self._live.wanted,
            health=health.is_sampling,
            has_just_stopped=self._steps_near_stop > 0,
        )

    def abandon(self) -> None:
        """Take a new lock in a forked child, where a thread that no longer exists may hold the old one."""
        self._lock = threading.RLock()


def _breaking_on(orders: Orders, kinds: frozenset[FaultKind]) -> Orders:
    """Add these kinds of fault to the orders. A NaN is the worst of spikes, so whoever stops at those stops at it."""
    return structs.replace(
        orders,
        until_nan=orders.until_nan or not kinds.isdisjoint(OF_UPDATES),
        until_spike=orders.until_spike or "spike" in kinds,
        on_exception=orders.on_exception or "exception" in kinds,
    )
