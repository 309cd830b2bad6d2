"""The programs, the store and the lock over both, with a program's moves between running and paused."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, TypeAlias

from msgspec import structs

from ..schema.control import Plan, Stop
from ..schema.messages import Launch
from ..schema.timeline import Mark
from ..tensors import limits
from .link import Link
from .live_frames import Frames
from .pauses import Pause, PausedAt
from .program import BreakpointTable, Program, Status
from .store import UNSUPPORTED, Sample, TensorStore

_SMALL = 5  # The pause log holds values with fewer elements than this.
_FINISHED_WITH_FRAMES = 2  # Live frames are outside the store's budget, so old programs do not keep theirs.
_SAVED_BYTES = 1 << 40  # A saved stop's values stay on disk, and only a few stops are open at a time.

# A program stops at these faults of its updates. With `spike`, it stops at a NaN or an Inf too.
Armed: TypeAlias = Literal["nothing", "nonfinite", "spike"]


class Debugger:
    """The root of the engine's state. Callers hold `lock` to read, and enter `changing()` to write."""

    def __init__(self, memory_bytes: int) -> None:
        self.lock = threading.Condition()
        sample_ids = itertools.count(1)
        self.store = TensorStore(memory_bytes, sample_ids)
        self.programs: dict[str, Program] = {}
        # The saved stops that are open are kept apart, so that they take no room from programs, nor their place.
        self.saved_store = TensorStore(_SAVED_BYTES, sample_ids)
        self.saved: dict[str, Program] = {}
        # Starts from the clock, so that a tab left open does not mistake a new server for the old one.
        self.version = int(time.time() * 1000)
        self.started = self.version  # A tab tells a restarted TensorBoard by this.
        self.closed = False
        # What was asked without naming a program. One that is no restart of another starts from it.
        self.default_breakpoints: BreakpointTable = {}
        self.default_breakpoints_version = 0
        self.unclaimed_acks = 0
        self._ids = itertools.count(1)
        self._stop_ids = itertools.count(self.version)
        self._stale = False

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Wake all who wait for a change."""
        with self.lock:
            try:
                yield
            finally:
                self.version += 1
                self._stale = False
                self.lock.notify_all()

    def touch(self) -> None:
        """Note a change of a kind too frequent to announce each time: the next `tick` does."""
        self._stale = True

    def tick(self) -> None:
        """Announce the changes noted, and end what closed tabs had asked for. It is called a few times a second."""
        with self.lock:
            for program in self.programs.values():
                self.send_orders(program, only_views=True)
            if self._stale:
                with self.changing():
                    pass

    def wait_for(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        with self.lock:
            return bool(self.lock.wait_for(lambda: self.closed or condition(), timeout))

    def close(self) -> None:
        """Release every program, and close the stock client's gates at its next chance."""
        with self.changing():
            self.closed = True
            for program in self.programs.values():
                program.live.stop_video()
                if program.capabilities.needs_server:
                    self.run_on(program, Plan("detach"))

    def find(self, wanted: str | None) -> Program | None:
        """Find a program by id or name, or else the one that connected last, but not an attached program's Beholder."""
        with self.lock:
            newest_first = list(reversed(self.programs.values()))
            if not wanted:
                pausing = next((each for each in newest_first if each.can_pause), None)
                is_attached = pausing and pausing.link and pausing.capabilities.has_layers
                return pausing if is_attached else next(iter(newest_first), None)
            found = self.programs.get(wanted) or next((each for each in newest_first if each.name == wanted), None)
        if found is None:
            raise ValueError(f"no program is called {wanted!r:.100}")
        return found

    def store_of(self, program: Program) -> TensorStore:
        return self.saved_store if program.capabilities.is_saved else self.store

    def group_of(self, program: Program) -> list[Program]:
        """Return the connected ranks of the program's job, or just the program."""
        if program.job is None or program.link is None or program.capabilities.is_saved:
            return [program]
        return [each for each in self.programs.values() if each.job == program.job and each.link]

    def connect(self, launch: Launch, link: Link) -> Program:
        """Add a program. A restart of a program takes over its breakpoints and watches."""
        if len(self.programs) >= limits.PROGRAMS:
            self._forget_one()
        for finished in [each for each in self.programs.values() if each.link is None][:-_FINISHED_WITH_FRAMES]:
            finished.live.frames = Frames()
        launch = structs.replace(launch, started=launch.started or time.time())
        program = Program(str(next(self._ids)), launch, link.client, link.capabilities, link)
        same = (each for each in reversed(self.programs.values()) if each.launch.project == launch.project)
        earlier = next((each for each in same if (each.name, each.client) == (launch.name, link.client)), None)
        program.breakpoints = dict(earlier.breakpoints if earlier else self.default_breakpoints)
        if earlier:
            program.watches = list(earlier.watches)
            program.chose_on_exception = earlier.chose_on_exception
            program.own_sensitivity, program.chosen_sensitivity = earlier.own_sensitivity, earlier.chosen_sensitivity
            texts = earlier.sources.files | earlier.earlier_files
            program.earlier_files = {each.file: texts[each.file] for each in program.breakpoints if each.file in texts}
            catalogs = filter(None, (earlier.catalog, earlier.earlier_catalog))  # It may have died at its first stop.
            program.earlier_catalog = max(catalogs, key=lambda catalog: len(catalog.tensors))
        if program.can_pause:
            program.banked_acks, self.unclaimed_acks = self.unclaimed_acks, 0
        self.programs[program.id] = program
        return program

    def join(self, program: Program, job: str, rank: int) -> None:
        """Make the program a rank of a job. One that comes late takes up the breakpoints of the others."""
        program.job, program.rank = program.job or self._run_of_job(program, job, rank), rank
        for other in self.group_of(program):
            program.breakpoints |= other.breakpoints
            program.on_exception |= other.chose_on_exception
            program.chosen_sensitivity = program.chosen_sensitivity or other.chosen_sensitivity
        program.breakpoints_version += 1
        if program.orders and program.orders != program.current_orders():
            self.send_orders(program)

    def _run_of_job(self, program: Program, job: str, rank: int) -> str:
        """Return the id of this run of a job: a new one if this rank is taken, or the others left before it came."""
        runs = (each.job for each in reversed(self.programs.values()) if each.job)
        latest = next((each for each in runs if each.rpartition("#")[0] == job), None)
        ranks = [each for each in self.programs.values() if latest and each.job == latest]
        is_over = all(each.link is None and each.last_seen < program.connected_at for each in ranks)
        if latest is None or is_over or any(each.rank == rank for each in ranks):
            return f"{job}#{program.id}"
        return latest

    def _forget_one(self) -> None:
        gone = (each for each in self.programs.values() if each.link is None or each.status == "between_runs")
        if (oldest := next(gone, None)) is None:
            raise ValueError(f"TensorBoard already debugs {limits.PROGRAMS} programs, which is its limit")
        self.store.forget(self.programs.pop(oldest.id).id)

    def disconnect(self, program: Program, status: Status, detail: str = "", headline: str = "") -> None:
        """Mark the program as gone. Its tensors, sources and breakpoints stay."""
        program.keep_handles(())
        program.stop, program.status, program.detail, program.link = None, status, detail, None
        program.banked_acks, program.orders, program.last_seen, program.headline = 0, None, time.time(), headline
        program.notices.pop("saving", None)
        program.live.stop_video()

    def _numbered(self, stop: Stop) -> Stop:
        """Return the stop under an id of the engine's, which no other program's stop has."""
        return structs.replace(stop, id=next(self._stop_ids))

    def pause(self, program: Program, stop: Stop) -> None:
        """Take in a stop. The program waits until its link's `resume` is called, which may be at once."""
        program.link_stop, program.let_through = stop.id, None
        program.stop = program.last_stop = stop = self._numbered(stop)
        program.status = "saved" if program.capabilities.is_saved else "paused"
        program.has_waited, program.save_error, program.computed, program.edits = True, "", {}, []
        program.move_to(stop.moment, stop.program_step)
        if not (stop.origin or (program.plain_stops and program.plain_stops[-1].step == stop.step)):
            program.plain_stops.append(Mark(stop.step, "stop", stop.text))
        if stop.tensor and program.can_pause:
            program.hits[stop.tensor] += 1
        program.samples_version += 1
        program.pauses.append(Pause(time.time(), program.run_key, self._paused_at(program, stop.tensor)))
        released, program.released_from = program.released_from, None
        if released and _same_place(released[0], stop):
            self.resume(program, released[1])
        elif program.banked_acks:
            program.banked_acks -= 1
            self.run_on(program, Plan("step"))

    def pass_fault(self, program: Program, stop: Stop) -> None:
        """Note a fault that the program has skipped or ends at, so that there is nothing to release."""
        program.last_stop, program.has_waited, program.save_error = self._numbered(stop), False, ""
        if stop.step >= program.step:
            program.move_to(stop.moment, stop.program_step)
        program.samples_version += 1
        if stop.origin and not stop.origin.ended_in:
            program.write_log(stop.moment, stop.text + "; update skipped" * stop.origin.can_skip)

    def _paused_at(self, program: Program, name: str | None) -> PausedAt | None:
        info = program.catalog.tensors.get(name or "")
        if name is None or (info and info.kind == "point"):
            return None
        latest = self.store_of(program).latest(program.id, name)
        sample = latest or Sample(program.id, name, program.moment, UNSUPPORTED, ())
        small = sample.value.copy() if sample.value is not None and sample.value.size < _SMALL else None
        is_scope = name.partition(":")[0] in program.scopes
        return PausedAt(name, program.device_of(info) if info else "", is_scope, sample.dtype, sample.shape, small)

    def run_on(self, program: Program, plan: Plan, armed: Armed | None = None, let_through: bool = False) -> None:
        """Give every rank of the job the plan, and release them. A bad update is skipped unless it is let through."""
        stop = program.stop
        is_spike = plan.mode != "detach" and stop is not None and stop.reason == "spike"
        if let_through and not is_spike:
            armed = "nothing"  # The weights are about to be spoiled, so every later step would stop too.
        for rank in self.group_of(program):
            rank.plan = plan
            rank.health.released(for_experiments=plan.mode == "examine")
            if armed:
                rank.until_nan, rank.until_spike = armed != "nothing", armed == "spike"
            rank.on_exception &= plan.mode != "detach"
            if rank.stop:
                self.resume(rank, let_through)
            else:
                rank.released_from = (stop, let_through) if stop else None
                rank.status = "detached" if plan.mode == "detach" else rank.status
                self.send_orders(rank)

    def resume(self, program: Program, let_through: bool = False) -> None:
        program.stop, program.status = None, "detached" if program.plan.mode == "detach" else "running"
        program.orders, program.computed, program.edits = program.current_orders(), {}, []
        program.let_through = let_through
        if program.link:
            program.link.resume(program.link_stop, program.orders, let_through)

    def left(self, program: Program, link_stop: int, is_terminating: bool) -> None:
        """Note that the program has left a stop by itself. After SIGTERM its job runs past every breakpoint."""
        if program.stop and program.link_stop == link_stop:
            program.stop, program.status = None, "running"
        if is_terminating:
            program.write_log(program.moment, "SIGTERM released the program. It stops again only if you press Pause.")
            self.run_on(program, Plan("until"))

    def send_orders(self, program: Program, only_views: bool = False) -> None:
        """Send the present orders. With `only_views`, do so only if Live or Health has changed: a quick check."""
        given = program.orders
        if only_views and given and (given.live, given.health) == (program.live.order(), program.health.is_wanted()):
            return
        if program.link:
            program.orders = program.current_orders()
            program.link.send(program.orders)


def _same_place(one: Stop, other: Stop) -> bool:
    if one.origin and other.origin:  # Each rank follows its own chain to a tensor of its own.
        return one.step == other.step
    if one.reason == "line" and one.stack[-1:] != other.stack[-1:]:
        return False
    return (one.moment, one.reason, one.tensor) == (other.moment, other.reason, other.tensor)
