"""Working out which variant of a function the demand calls for, and building it."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import tensorflow as tf

from ....agent.console import warn
from ....agent.contract import Agent, MarkedLines
from ....schema.catalog import BEFORE_UPDATE
from ....tensors.limits import MIB
from .. import private
from ..capture.variables import Variables
from ..values import components_of, variable_of
from .functions import Function, is_unrepeatable
from .interpreter import Scope
from .seeded_random import stand_ins_for_seeded_ops
from .taps import TapHandler
from .variants import Export, Rewrite, VariantSpec
from .wrapper import Checks, Wrapper

LEFT_XLA = "XLA is off while a breakpoint or a condition is set. Rounding and random draws may differ."
_OTHER_NUMBERS = "This function's seeded random ops draw other numbers than they would have without the debugger."
_COPIED_TO_HOST = (
    "To be able to take back a bad update, Run until NaN copies {:,.0f} MiB of variables to the host at each step, "
    "which slows it down. They do not fit in the debugger's memory on the device."
)
_RUNS_BEFORE_SAMPLING = 7  # Building a variant takes as long as many steps, so a short run is spared it.
_SAMPLED_ELEMENTS = 1 << 18
_USUAL_LENGTH = 128  # Stands for a size that differs from call to call.


class _Request(NamedTuple):
    """What is wanted of one call."""

    taps: bool
    waits_at: frozenset[str]  # The graph waits at the taps of these tensors, so that they can be edited at a stop.
    # The kinds of tensor to return, for Live and Health. A returned tensor's buffer cannot be reused in place, and
    # a variant for each choice of tensors would stall the training whenever the user scrolls.
    returns: frozenset[str]
    first_rows: bool  # Only Health looks, unasked, so those tensors are cut short and take little memory.
    checks: bool
    replayable: bool  # A fault may follow, so what the call began with is put aside.
    lines: MarkedLines


_HEALTH_KINDS = frozenset({"input", "activation", "op", "weight_gradient", "loss", "watch"})
_TAPPED_KINDS = _HEALTH_KINDS | {"gradient", "attention"}
_BATCH_KINDS = ("input", "labels")  # A checked call returns these too, for a stop at a fault to show.


class Builder:
    """The chooser of each call's variant. It builds one the first time, and keeps it with its function."""

    def __init__(self, agent: Agent, taps: TapHandler, variables: Variables) -> None:
        self._agent, self._taps, self._variables = agent, taps, variables
        self.has_new_stand_ins = False

    def hand_over_draws(self, function: Function) -> None:
        """Have the program's own calls draw from the stand-ins too, since the counts in its kernels are now behind."""
        self.has_new_stand_ins = False
        inners = ((path, inner.seeded_ops or {}) for inner, path in function.walk())
        ops = {(*path, *key): op for path, own in inners for key, op in own.items()}
        variant = Rewrite(function, VariantSpec(lambda _: (), seeded_ops=ops), None, Scope()).run()
        private.redirect(function.atomic, variant.name, variant.keep_alive)

    def choose(self, function: Function, args: list[Any]) -> Wrapper | None:
        """Return the variant for this call, or None if the function's own trace is to run."""
        agent = self._agent
        demand = agent.demand
        lines = self.lines_in(function)
        taps = demand.may_pause or bool(lines) or ("breakpoint" in function.roles and agent.setup.can_pause)
        samples = demand.samples_health and (not demand.samples_unasked or self._may_sample_unasked(function))
        waits_at = self._waits_at(function) if taps else frozenset()
        returns = self._kinds_wanted(samples) if (demand.live or samples) and not taps else frozenset()
        first_rows = bool(returns) and not demand.live and demand.samples_unasked
        request = _Request(taps, waits_at, returns, first_rows, demand.until_nan, demand.replayable, lines)
        if not taps:
            agent.listing.notice("xla", "")
        if not any(request) and not function.seeded_ops:
            return None
        wrapper: Wrapper = function.variant(request, partial(self._build, function, request, args))
        if wrapper.variant.left_xla:
            agent.listing.notice("xla", LEFT_XLA)
        return wrapper

    def lines_in(self, function: Function) -> MarkedLines:
        """Return the marked lines, or none if the function has no op of theirs, so that it stays as it is."""
        marked = self._agent.lines.marked_lines() if self._agent.demand.decider.on_lines else frozenset()
        return marked if marked and any(each.line_points(marked) for each, _ in function.walk()) else frozenset()

    def _waits_at(self, function: Function) -> frozenset[str]:
        """Return the tensors that can stop. Where a stop is certain, the user may go on to any tensor of the call."""
        demand = self._agent.demand
        names = function.tensor_names
        asked = frozenset(filter(demand.decider.wants, names))
        is_involved = bool(asked) or (function.differentiates and demand.decider.wants(BEFORE_UPDATE))
        is_certain = demand.keeps == "expected" and (is_involved or demand.decider.plan.mode != "continue")
        return (names - function.derived_names) | asked if is_certain or function.always_breaks else asked

    def _may_sample_unasked(self, function: Function) -> bool:
        """Return False if a new variant would compile again, restart a seeded sequence or differ between workers."""
        if (function.runs < _RUNS_BEFORE_SAMPLING and not self._agent.health.data.wants_scores) or self._agent.job:
            return False
        has_own_draws = function.seeded_ops is None and function.has_seeded_ops
        return not (has_own_draws or any(each.is_xla for each, _ in function.walk()))

    def _kinds_wanted(self, samples: bool) -> frozenset[str]:
        agent = self._agent
        shown = frozenset(info.kind for name in agent.demand.live if (info := agent.listing.known(name)))
        # The default view has both, and one variant serves whichever of them are on screen.
        shown |= {"input", "activation"} if shown & {"input", "activation"} else set()
        return (shown & _TAPPED_KINDS) | (_HEALTH_KINDS if samples else set())

    def _build(self, function: Function, request: _Request, args: list[Any]) -> Wrapper:
        agent = self._agent
        # Under `tb-debugger check` one variant serves throughout, and so counts its draws itself.
        if function.seeded_ops is None and (agent.setup.is_in_block or not agent.setup.only_checks):
            ops, is_exact = stand_ins_for_seeded_ops(function.whole)
            function.replace_seeded_ops(ops)
            self.has_new_stand_ins |= bool(ops)
            if not is_exact:
                agent.listing.notice("seeded ops", _OTHER_NUMBERS)

        kinds = request.returns.union(_BATCH_KINDS if request.checks and not agent.setup.only_checks else ())
        cut = {"activation", "op", "watch"} | ({"input"} if agent.setup.only_checks else set())

        checks = self._checks_of(function, args) if request.checks else None

        def exports(inner: Function) -> Iterator[Export]:
            for point in inner.points:
                is_checked = point.is_checked or bool(checks and checks.is_by_hand and point.role == "computed")
                if any(symbol.info.kind in kinds for symbol in point.symbols) or (request.checks and is_checked):
                    for symbol in point.symbols:
                        for tensor in symbol.tensors:
                            rows = _rows_to_sample(tensor) if request.first_rows and symbol.info.kind in cut else 0
                            key = (inner.references[tensor.name],)
                            yield Export(key, tensor.dtype, point, symbol.name, is_checked, point.is_loss, rows)
            if request.checks:
                # A replay takes random draws, batches and the results of collective ops as they were.
                given = (each for node in filter(is_unrepeatable, inner.nodes) for each in inner.outputs(node))
                yield from (Export((reference,), dtype) for reference, dtype in given if dtype != tf.resource)
                for loss in () if function.differentiates else inner.annotations.losses:
                    if loss.name in inner.references:
                        yield Export((inner.references[loss.name],), loss.dtype, is_checked=True, is_loss=True)

        tap = self._taps.host_function if request.taps else None
        spec = VariantSpec(exports, tap, request.waits_at, request.lines, function.seeded_ops or {})
        wrapper = Wrapper(function, spec, args, checks, is_asked=any(request))
        if request.returns and not request.first_rows:
            self._taps.note_unseen(function, wrapper.variant, request.returns)
        if wrapper.bytes_to_host:
            text = _COPIED_TO_HOST.format(wrapper.bytes_to_host / MIB)
            warn(text) if agent.setup.only_checks else agent.listing.notice("copied to host", text)
        return wrapper

    def _checks_of(self, function: Function, args: list[Any]) -> Checks:
        variables = self._variables
        names = {name for point in function.all_points for name in point.weights}
        weights = [place for place, each in enumerate(args) if variables.handle_names.get(each) in names]
        written = [place for place in function.written_arguments if variables.is_watched(args[place])]
        by_hand = [place for place in written if variables.is_trained(args[place])]
        if is_by_hand := bool(by_hand) and "computed" in function.roles and not function.updates:
            weights = by_hand
        slots = (variable_of(each) for optimizer in function.optimizers() for each in optimizer.variables)
        left_out = {id(part.handle) for each in slots for part in components_of(each)} | {
            id(args[at]) for at in weights
        }
        return Checks(weights, [place for place in written if id(args[place]) not in left_out], is_by_hand)


def _rows_to_sample(tensor: Any) -> int:
    """Return how many of the tensor's rows Health takes unasked, or 0 for all."""
    if not tensor.shape.rank or (tensor.shape.num_elements() or math.inf) <= _SAMPLED_ELEMENTS:
        return 0
    return max(1, _SAMPLED_ELEMENTS // math.prod(size or _USUAL_LENGTH for size in tensor.shape[1:]))
