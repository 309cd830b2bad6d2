"""The step, pass or evaluation batch that a line belongs to.

The step's machine moves at a model's call, so between two calls it is still at the batch that is over. A line's
position among the calls that have been seen says more: past one, it belongs to that call's batch, ahead of one to the
batch that the call will begin, and outside their loops to no batch.
"""

import copy
import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, reduce
from types import FrameType, ModuleType

from ...schema.moment import Moment
from ..call_names import CallNames
from ..contract import ModelCall, NamesLayers
from ..demand_keeper import DemandKeeper
from ..program import Program
from ..stacks import RawStack, frames_from, is_users, is_users_class, raw_stack
from ..variables import objects
from .places import file_of
from .positions import Position, calls_ahead, has_passed, position_of, shared

_MOST_SITES = 64
_NOTED_EVERY = 16  # While nothing is asked for, only one step in so many has its sites noted.


@dataclass(eq=False)
class _Site:
    """A place where the program calls a model, or without a `call` where it differentiates or updates."""

    stack: RawStack
    call: ModelCall | None
    evaluates: bool

    @cached_property
    def position(self) -> Position:
        return position_of(self.stack)


class LineMoments:
    """Notes the sites of the program's loops, and places a line among them. It never moves the step's machine."""

    def __init__(self, program: Program, demands: DemandKeeper) -> None:
        self.awaits_update = False  # A pass has had its site noted, and so its update is to have one.
        self._program, self._steps, self._demands = program, program.steps, demands
        self._passes: dict[object, _Site] = {}  # With the evaluation batches. The latest comes last.
        self._updates: dict[object, _Site] = {}
        self._loops: dict[_Site, int] = {}  # How many of a site's blocks the lines of its loop share.

    def pass_reached(self, call: ModelCall | None) -> None:
        """Note a model's call, or a backward pass that has begun a step by itself."""
        demand, moment = self._demands.current, self._steps.moment
        is_idle = demand.is_steady and not demand.decider.follows_lines
        if not (is_idle and moment.batch is None and moment.step % _NOTED_EVERY):
            self._note(self._passes, call)

    def update_reached(self) -> None:
        self._note(self._updates, None)
        self.awaits_update = False

    def _note(self, sites: dict[object, _Site], call: ModelCall | None) -> None:
        stack, evaluates = raw_stack(), self._steps.is_evaluating
        key = call, *[(id(code), offset) for code, offset in stack]  # Hashing code is slow.
        if (site := sites.pop(key, None)) is None or site.evaluates != evaluates:
            site, self._loops = _Site(stack, call, evaluates), {}
        sites[key] = site
        if len(sites) > _MOST_SITES:
            del sites[next(iter(sites))]
        self.awaits_update |= not evaluates

    def here(self, is_before_statement: bool = False) -> Moment:
        """Return the moment of the line that the program is at. Where its batch cannot be told, that names none."""
        steps, frames = self._steps, [frame for frame, _ in frames_from(self._program.training_thread)]
        here = position_of([(frame.f_code, frame.f_lasti) for frame in reversed(frames)])
        here = here[:-1] if is_before_statement else here
        sites = list(self._passes.values())
        depths = {site: depth for site in sites if self._is_in_loop(site, depth := shared(here, site.position))}
        depth = max(depths.values(), default=0)
        nearest = [site for site in depths if depths[site] == depth]
        if not nearest or (here and depth == len(here) and here[-1].kind == "loop"):  # A loop's head may end it.
            return steps.between_batches
        if not (passed := [site for site in nearest if has_passed(here, site.position)]):
            return self._ahead_of(nearest, here)
        if any(site.evaluates for site in passed) and (steps.is_evaluating or all(each.evaluates for each in passed)):
            return steps.moment
        if steps.latest_pass != steps.between_batches and self._is_in_new_batch_loop(here[depth:], frames):
            return steps.between_batches
        return steps.latest_pass

    def _ahead_of(self, sites: Sequence[_Site], here: Position) -> Moment:
        """Return the moment of the next call. If that may train or evaluate, it is not said to evaluate."""
        site = min(sites, key=lambda site: (site.evaluates, [block.at for block in site.position]))
        steps = copy.deepcopy(self._steps, {id(self._steps.names): CallNames()})
        steps.model_called(site.call) if site.call else steps.backward_began()
        depth = shared(here, site.position)
        is_on_the_way = depth == len(here) or here[depth].kind != "branch"
        return steps.moment if is_on_the_way or not steps.is_evaluating else self._steps.between_batches

    def _is_in_loop(self, site: _Site, depth: int) -> bool:
        """Return whether a line that shares so many of the site's blocks is in its loop."""
        if depth >= (loop := self._loop_of(site)):
            return bool(loop) or site is list(self._passes.values())[-1]  # A call in no loop is over with the next.
        if site.evaluates or site.position[loop - 1].is_users or not _innermost_loop(site.position[:depth]):
            return False
        # A library may have a loop of steps within one call, so there the loop of the line's own function counts.
        rest = itertools.takewhile(lambda block: block.kind != "function", site.position[depth:])
        return all(block.kind != "loop" for block in rest)

    def _loop_of(self, site: _Site) -> int:
        if (depth := self._loops.get(site)) is None:
            depth = self._loops[site] = self._batch_loop(site.position) if site.evaluates else self._step_loop(site)
        return depth

    def _step_loop(self, site: _Site) -> int:
        """Find the innermost loop around a pass and an update, since passes may have a loop of their own."""
        position = site.position
        depth = max((shared(position, each.position) for each in list(self._updates.values())), default=0)
        return _innermost_loop(position[:depth]) or _innermost_loop(position)

    def _batch_loop(self, position: Position) -> int:
        """Find an evaluation's own loop. A single batch within the training loop has only its statement."""
        training = [site.position for site in list(self._passes.values()) if not site.evaluates]
        depth = max((shared(position, each) for each in training), default=0)
        loops = [at for at, block in enumerate(position) if block.kind == "loop" and at >= depth]
        if not (loops or training):
            return max((at for at, block in enumerate(position) if block.is_users), default=0)
        if not loops:
            serves_both = depth == len(position) or position[depth].kind == "branch"
            return (_innermost_loop(position[:depth]) or depth) if serves_both else depth + 1
        # The user's innermost loop, or else the outermost of the library that has the innermost.
        inner = (at for at in loops if not any(block.is_users for block in position[at : loops[-1]]))
        depth = max((at for at in loops if position[at].is_users), default=next(inner)) + 1
        # In a loop that has yet to come to its training, an `if` around the call tells that it is no batch loop.
        is_conditional = not training and [block.kind for block in position[depth + 1 : depth + 2]] == ["branch"]
        return depth + 2 * is_conditional

    def _is_in_new_batch_loop(self, beyond: Position, frames: Sequence[FrameType]) -> bool:
        """Return whether a line is on the way to a call that has not been seen here, as in the first validation."""
        loops = {block for block in beyond if block.kind == "loop"}
        evaluations = [site for site in list(self._passes.values()) if site.evaluates]
        if any(not loops.isdisjoint(site.position[: self._loop_of(site)][-1:]) for site in evaluations):
            return True
        first = next((at for at, block in enumerate(beyond) if block.kind == "loop"), None)
        if first is None:
            return False
        count = 1 + sum(block.kind == "function" for block in beyond[first:])
        users = (frame for frame in frames[-count:] if is_users(frame.f_code.co_filename))
        return any(self._may_be_model(callee) for frame in users for callee in _called_next(frame))

    def _may_be_model(self, callee: object) -> bool:
        """Return whether this is a layer, or a library's callable object, as a compiled function is."""
        if any(adapter.names_of(callee) for adapter in NamesLayers.among(self._program.adapters)):
            return True
        is_plain = objects.is_a(callee, type) or type(callee).__module__.partition(".")[0] in sys.stdlib_module_names
        return callable(callee) and not is_plain and not is_users_class(type(callee))


def _innermost_loop(position: Position) -> int:
    return max((at + 1 for at, block in enumerate(position) if block.kind == "loop"), default=0)


def _called_next(frame: FrameType) -> Iterator[object]:
    """Return the variables, and their attributes, that the rest of the frame's loop or function calls."""
    variables = {**frame.f_globals, **frame.f_locals}
    for text in calls_ahead(file_of(frame.f_code.co_filename), frame.f_lineno):
        name, *attributes = re.split(r"(?=\.)", text)
        with suppress(LookupError, ValueError):
            if not objects.is_a(variables[name], ModuleType):
                yield reduce(objects.part_at, attributes, variables[name])
