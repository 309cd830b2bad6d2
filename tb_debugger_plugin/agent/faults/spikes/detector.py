"""Each optimizer's spike rule and new normal, and a few earlier batches to compare a spike with."""

import itertools
from collections import Counter, deque
from collections.abc import Iterable
from math import inf, isfinite

from msgspec import msgpack, structs

from ....schema.catalog import BEFORE_UPDATE, user_line
from ....schema.control import Breakpoint
from ....schema.health import Finding
from ....schema.origin import Examples
from ....schema.timeline import Mark
from ....tensors.dtypes import Array
from ...console import warn
from ...contract import FrameworkAdapter, RankVote, ReplayedPass, Replays, TalksToRanks, Update
from ...demand_keeper import DemandKeeper
from ...health.sampler import HealthSampler
from ...program import Program
from ...stacks import user_stack
from ...steps import Phase
from ...timeline import Numbers, joined
from ...values import State
from ..diagnosis import Fault, completed
from ..trials import kept_batch
from . import explanation, lead_up
from .blind_spots import BlindSpot
from .explanation import Cause, described
from .normal import NewNormal, Sighting
from .rule import OPENING, Fall, Spike, SpikeRule

_MOST_OPTIMIZERS = 16
_KEPT_BATCHES = 3
_KEPT_BATCH_BYTES = 8 << 20
_STEPS_TO_FRESH_BATCH = 16
_NO_REPLAYS = "this framework's steps cannot be run again"
_MOVING_TARGETS = "the loss was back at its untrained level, but its targets may have moved"
_HARD_EXAMPLE = "the loss was back at its untrained level, but one hard example may do that"


class _Course:
    """What is known of one optimizer's updates."""

    def __init__(self, sensitivity: float, number: int) -> None:
        self.rule, self.normal = SpikeRule(sensitivity), NewNormal()
        self.topic = f"new normal {number}"  # The ranks of a job meet their optimizers in the same order.
        self.batches: deque[tuple[int, list[Array]]] = deque(maxlen=_KEPT_BATCHES)
        self.batch_due: float = inf  # A batch is to be kept from this step on, whether or not Health samples it.
        self.step: int | None = None  # That of the latest update that was judged.
        self.idle_calls, self.idle_step = 0, -1  # So many calls have trained nothing, the latest ahead of that step.
        self.calm_step: int | None = None  # That of the latest update that was applied, unless that was a spike.
        self.let_through: list[tuple[float | None, float | None]] = []  # The new normal's latest updates in a row.


class SpikeDetector:
    """Judges each update, and learns from what became of it. Each optimizer has its own course, as a GAN needs.

    `judge` comes first, then `explain` if the update is a fault, and then `skipped` or `applied`.
    """

    # These describe the update that was judged last.
    _course: _Course
    _numbers: tuple[int, float | None, float | None]
    _spike: Spike | None = None
    _is_normal = False  # Its spike is within the new normal.
    _cause: Cause | None = None

    def __init__(self, program: Program, demands: DemandKeeper, health: HealthSampler) -> None:
        self.sensitivity = program.setup.options.spike_sensitivity  # The program's own, which the tab's overrides.
        self.pending: Numbers | None = None  # These have been checked since the latest update was judged.
        self._program, self._demands, self._health = program, demands, health
        self._steps, self._attempt = program.steps, program.error_boundary.attempt
        self._courses: dict[int, _Course] = {}
        self._numbering = itertools.count()
        self._finding: Finding | None = None
        self._blind_spots: dict[str, BlindSpot] = {}

    def blind_spots(self) -> list[BlindSpot]:
        """Return the steps so far in which no spike of the loss could be told, by their reason."""
        return list(self._blind_spots.values())

    def start_over(self, optimizer: int | None = None) -> None:
        """Forget the history of a new optimizer, or of all for a new model."""
        for key in [each for each in self._courses if optimizer in (None, each)]:
            del self._courses[key]

    def set_sensitivity(self, sensitivity: float) -> None:
        self.sensitivity = sensitivity

    def add(self, numbers: Numbers) -> None:
        self.pending = joined(self.pending, numbers) if self.pending else numbers

    def drop_pending(self) -> None:
        self.pending = None

    def judge(self, adapter: FrameworkAdapter, update: Update) -> RankVote:
        """Return what this rank has against the pending update."""
        assert self.pending is not None
        (step, loss, norm, _), self.pending = self.pending, None
        self._course = course = self._courses.get(self._steps.optimizer_id) or self._new_course()
        loss = loss if loss is not None and isfinite(loss) else None
        norm = norm if norm is not None and isfinite(norm) else None
        self._numbers = step, loss, norm
        if (sensitivity := self._demands.orders.spike_sensitivity or self.sensitivity) != course.rule.sensitivity:
            course.rule.set_sensitivity(sensitivity)
        if (idle_calls := self._steps.calls_that_train_nothing) != course.idle_calls:
            course.idle_calls, course.idle_step = idle_calls, step
        fall, why_blind = None, course.rule.why_blind(step, loss)
        spike = course.rule.judge(step, loss, norm)
        if spike is None and (fall := course.rule.fall(step, loss)):
            why_blind = self._excuse(adapter, fall, step)
            spike = None if why_blind else fall.spike
        if loss is not None or self._steps.phase is not Phase.UPDATED:  # Else it shares the loss of the update before.
            if why_blind:
                self._blind_spots.setdefault(why_blind, BlindSpot(why_blind)).add(step, course.step)
            course.step = step
        self._spike = spike
        if spike is None:
            return "clean"
        self._cause, self._is_normal = None, self._is_covered(adapter, spike)
        if self._is_normal:
            return "clean"
        if self._health.trains_for_first_time(each.name for each in update.gradients):
            self._spike = None  # A new task's head has begun, or layers have been unfrozen: there is no usual level.
            self._health.schedule.hurry(step + 1)
            return "clean"
        if fall and spike.shape == "gradual" and self._skips_unasked():
            return "clean"  # It becomes a finding. Skips cannot undo it, and would end a job that has a new task.
        return "loss" if spike.measure == "loss" else "gradient"

    def explain(self, adapter: FrameworkAdapter, is_own: bool) -> Fault:
        """Return the update's fault. Unless it `is_own`, another rank has more to say of it."""
        spike, step, rank = self._spike, self._numbers[0], self._program.rank
        if spike is None or self._is_normal or not is_own:
            return explanation.from_another_rank(spike, step, rank)
        with self._attempt("explain a spike") as attempt:
            fault, self._cause = explanation.explain(spike, self._evidence(adapter, spike), rank)
        if attempt.failure:
            fault, self._cause = explanation.unexplained(spike, attempt.failure, rank), Cause("unknown")
        return fault

    def skipped(self, adapter: FrameworkAdapter, in_a_row: int) -> None:
        """Count a spike that was skipped unasked. Whoever was asked, and chose to skip it, does not want its like."""
        if self._skips_unasked():
            self._count(adapter, in_a_row)

    def applied(self, adapter: FrameworkAdapter, stops: bool, was_fault: bool) -> None:
        """Learn from the update. With `stops`, a spike is a fault now."""
        course, spike, (step, loss, norm) = self._course, self._spike, self._numbers
        if spike is None:
            course.rule.accept(step, loss, norm, None)
            course.calm_step = step
            is_sampled = self._demands.current.samples_health and not self._health.schedule.is_extra
            if stops and (is_sampled or step >= course.batch_due) and not was_fault:
                self._keep_batch(adapter)
            return
        if self._is_normal:
            self._let_through(adapter, spike)
        else:
            if was_fault:
                self._count(adapter, in_a_row=1)
            else:
                self._make_finding(spike, step)
            course.rule.accept(step, loss, norm, spike)
        # If the data has changed for good, the weights will forget the batches that are kept.
        course.calm_step, course.batch_due = None, step + _STEPS_TO_FRESH_BATCH if self._is_normal else inf

    def _new_course(self) -> _Course:
        if len(self._courses) == _MOST_OPTIMIZERS:
            self.start_over(next(iter(self._courses)))
        course = self._courses[self._steps.optimizer_id] = _Course(self.sensitivity, next(self._numbering))
        return course

    def _skips_unasked(self) -> bool:
        setup = self._program.setup
        return setup.options.on_fault == "skip" or (setup.options.on_fault == "pause" and not setup.can_pause)

    def _excuse(self, adapter: FrameworkAdapter, fall: Fall, step: int) -> str:
        """Return why a healthy run may be back at its untrained loss here, if it may."""
        course = self._course
        others = (each.step for each in self._courses.values() if each is not course)
        has_rival = any(each is not None and step - each <= OPENING for each in others)
        # A new rollout, a target network or an adversary sets a task that the model has not seen.
        if has_rival or course.idle_step >= fall.spike.since:
            return _MOVING_TARGETS
        rows = 1
        with self._attempt("look for what may excuse a spike"):
            if _has_twin(item for each in self._program.adapters for item in each.state()):
                return _MOVING_TARGETS
            if fall.rows > rows and isinstance(adapter, Replays) and (recorded := adapter.latest_pass()):
                rows = recorded.size * (self._steps.moment.part + 1)
        return _HARD_EXAMPLE if fall.rows > max(1, rows) else ""

    def _is_covered(self, adapter: FrameworkAdapter, spike: Spike) -> bool:
        course, (step, _, norm) = self._course, self._numbers
        rates = lead_up.rates(self._program.timeline.latest)
        self._fetch_normal(adapter)
        if not course.normal.covers(step, spike, *rates):
            return False
        of_norm = course.rule.judge(step, None, norm) if spike.measure == "loss" else None
        return of_norm is None or course.normal.covers(step, of_norm, *rates)

    def _count(self, adapter: FrameworkAdapter, in_a_row: int) -> None:
        """Count the fault towards a new normal if it is the data's, or if nothing speaks for the weights."""
        course, spike, cause, timeline = self._course, self._spike, self._cause, self._program.timeline
        if spike is None or cause is None or cause.blame == "weights":
            return
        is_sudden = spike.shape == "sudden"
        if cause.blame == "data" or (is_sudden and lead_up.was_calm(timeline.latest, course.calm_step, in_a_row > 1)):
            step, loss, norm = self._numbers
            top_rate = lead_up.top_rate(timeline.timeline())
            seen = Sighting(step, spike, loss, norm, top_rate, cause.is_broad, cause.example, in_a_row)
            self._fetch_normal(adapter)
            course.normal.add(seen, course.rule.sensitivity)
            self._post_normal(adapter)

    def _fetch_normal(self, adapter: FrameworkAdapter) -> None:
        """Take over what the job has learnt, since a new source may come on any rank, and its updates move them all.

        A rank that is behind only has the job skip one more update: the vote decides, and not this.
        """
        if self._program.job and isinstance(adapter, TalksToRanks) and (note := adapter.posted(self._course.topic)):
            self._course.normal = msgpack.decode(note, type=NewNormal)

    def _post_normal(self, adapter: FrameworkAdapter) -> None:
        if self._program.job and isinstance(adapter, TalksToRanks):
            adapter.post(self._course.topic, msgpack.encode(self._course.normal, enc_hook=float))

    def _let_through(self, adapter: FrameworkAdapter, spike: Spike) -> None:
        """Keep a spike of the new normal out of the history, where it would hide larger ones, unless all are such."""
        course, program, (step, loss, norm) = self._course, self._program, self._numbers
        level = course.normal.came_back(step)
        self._post_normal(adapter)
        if level:
            text = explanation.new_normal(spike, step, level)
            warn(text)
            program.timeline.mark(Mark(step, "finding", text))
            program.publisher.notice("new normal", text)
        course.let_through = [*(course.let_through if course.calm_step is None else ()), (loss, norm)]
        if len(course.let_through) == OPENING:
            course.rule.adopt(course.let_through)
            course.let_through = []

    def _keep_batch(self, adapter: FrameworkAdapter) -> None:
        self._course.batch_due = inf
        with self._attempt("keep a batch to compare a spike with"):
            if isinstance(adapter, Replays) and (batch := kept_batch(adapter.latest_pass(), _KEPT_BATCH_BYTES)):
                self._course.batches.append((self._numbers[0], batch))

    def _evidence(self, adapter: FrameworkAdapter, spike: Spike) -> explanation.Evidence:
        program = self._program
        replayed = adapter.replay_pass(spike.measure) if isinstance(adapter, Replays) else ReplayedPass(_NO_REPLAYS)

        def complete(examples: Examples) -> Examples:
            return (completed(replayed.batch, examples, program.adapters)[1] if replayed.batch else None) or examples

        return explanation.Evidence(
            program.steps.moment.step,
            replayed._replace(batch=replayed.batch and completed(replayed.batch, None, program.adapters)[0]),
            next((each for each in reversed(self._course.batches) if each[0] < spike.since), None),
            self._health.history,
            program.timeline.recent(),
            program.publisher.catalog,
            complete,
        )

    def _make_finding(self, spike: Spike, step: int) -> None:
        """Make a finding of a spike that is no reason to stop. A later one only adds to the count."""
        program = self._program
        with self._attempt("word a finding"):
            if earlier := self._finding:
                text = earlier.text.partition(" The latest")[0] + f" The latest was at step {step}."
                self._finding = structs.replace(earlier, text=text, count=earlier.count + 1)
            else:
                text = f"{described(spike)} Run until spike, or --break-on spike, stops there and explains it."
                self._finding = Finding("spike", "loss", text, step, user_line(user_stack()), _breakpoint(spike))
            program.findings.add(self._finding)
            program.findings.flush()
            program.timeline.mark(Mark(step, "finding", described(spike)))


def _has_twin(state: Iterable[State]) -> bool:
    """Return whether the weights come in pairs, as with a target network, which compiled code may call unseen."""
    shapes = Counter(each.read().shape for each in state if each.kind in ("weight", "buffer"))
    shapes.pop((), None)
    return bool(shapes) and not any(count % 2 for count in shapes.values())


def _breakpoint(spike: Spike) -> Breakpoint:
    if spike.measure == "loss" and spike.shape == "sudden":
        return Breakpoint("loss", condition=f"loss > {(spike.highest + spike.value) / 2:.3g}")
    return Breakpoint(BEFORE_UPDATE, condition=f"step >= {spike.since}")
