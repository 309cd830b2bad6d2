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
from .demand import Demand
from .faults.options import OF_UPDATES
from .health.sampler import HealthSampler
from .live import LiveCapture
from .observer import Observer
from .program import Program
from .steps import Phase

_STEPS_NEAR_STOP = 2


class DemandKeeper:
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
        """Work out the demand for the step or the evaluation batch that is running."""
        orders, steps, health, live = decider.orders, self._program.steps, self._health, self._live.wanted
        if orders.plan.mode == "detach":
            return Demand(decider)
        if self._observer and self._observer.wants_tensors:
            # Its taps block as a breakpoint's do, so it reads each weight before the update.
            return Demand(decider, may_pause=True, lists=True, inspects=True, taps=True, wants_all=True)
        if self._observer:  # A compiled loop of steps must not run past the first that is wanted.
            return Demand(decider, has_views=True)
        is_training = not steps.is_evaluating
        is_shown = self._program.setup.shows_faults  # A saved stop needs all that a live one does.
        listing = self._steps_to_list > 0 or (health.is_sampling and health.is_first)
        # A stop at a line is expected only just after another, so that a line which is seldom reached is free.
        expected = decider.expects_stop(steps.moment.step) or (decider.follows_lines and self._steps_near_stop > 0)
        possible = decider.can_stop or (orders.until_nan and is_shown and is_training)
        may_pause = expected or not decider.is_idle or bool(decider.operands())
        lists = (expected or listing) and is_training
        samples_health = health.is_sampling and is_training
        has_views = bool(orders.live or orders.health)
        inspects = may_pause or lists or samples_health or bool(live)
        replayable = orders.until_nan or orders.on_exception
        varies = inspects or listing or health.is_sampling or has_views
        return Demand(
            decider,
            until_nan=orders.until_nan,
            until_spike=orders.until_nan and orders.until_spike,
            replayable=replayable,
            may_pause=may_pause,
            keeps="expected" if expected else "possible" if possible else None,
            keeps_watched=is_shown,
            lists=lists,
            live=live,
            samples_health=samples_health,
            has_views=has_views,
            taps=inspects or possible,
            inspects=inspects,
            is_steady=not varies and orders.plan.mode in ("continue", "until"),
            is_quiet=not (varies or possible or replayable) and orders.plan.mode == "continue",
        )

    def abandon(self) -> None:
        """Take a new lock in a forked child, where a thread that no longer exists may hold the old one."""
        self._lock = threading.RLock()


def _breaking_on(orders: Orders, kinds: frozenset[FaultKind]) -> Orders:
    """Add these kinds of fault to the orders. A NaN is the worst of spikes, so whoever stops at those stops at it."""
    needs_recording = orders.plan.mode == "examine"  # The experiments run on an update that is being checked.
    return structs.replace(
        orders,
        until_nan=orders.until_nan or needs_recording or not kinds.isdisjoint(OF_UPDATES),
        until_spike=orders.until_spike or "spike" in kinds,
        on_exception=orders.on_exception or "exception" in kinds,
    )
