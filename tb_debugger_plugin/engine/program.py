"""What the server knows of one attached process."""

import time
from collections import Counter, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from msgspec import Struct, structs

from ..schema.catalog import NOT_ALL_LISTED, Catalog, TensorInfo
from ..schema.control import Breakpoint, Orders, Plan, Stop
from ..schema.messages import Launch
from ..schema.moment import Moment
from ..schema.timeline import MOST_MARKS, Mark, Timeline
from ..tensors import limits
from ..tensors.dtypes import Array
from ..tensors.libraries import Library
from .health import Health
from .link import Capabilities, Client, Link
from .live_view import LiveView
from .pauses import PauseLog, RunKey
from .sources import SourceManager, moved_lines
from .store import Sample

Status: TypeAlias = Literal["running", "paused", "between_runs", "detached", "ended", "failed", "lost", "saved"]
BreakpointTable: TypeAlias = dict[Breakpoint, None]  # A set that keeps its order.


class LogLine(Struct, frozen=True):
    """One line of the tab's Log."""

    step: int
    text: str
    when: str  # The step, with its pass or evaluation batch if it has one.


class DeviceGraph(Struct, frozen=True):
    """The part of a run's graph that is on one device."""

    graph_def: bytes
    gated: list[tuple[str, str, int, str]]  # Node, op type, slot, debug op.


class Edit(Struct, frozen=True):
    """One use of Set value."""

    id: int
    tensor: str
    slicing: str
    text: str  # What the Log says of it.
    earlier: Array | None  # The slice held this before, unless that was too large to keep.
    replaced: int  # The id of the sample that was the tensor's latest.


class Alert(Struct):
    """Counts of how often one tensor has held a NaN or an Inf."""

    first_time: float
    nan: int = 0
    neg_inf: int = 0
    pos_inf: int = 0


@dataclass(eq=False)
class Program:
    """One run of one process. It stays after the process has gone."""

    id: str
    launch: Launch
    client: Client
    capabilities: Capabilities
    link: Link | None = None  # None once the program is gone.
    identity: str | None = None  # The program keeps it when it reconnects.
    status: Status = "running"
    detail: str = ""  # The exception, if it failed; why, if it was lost.
    headline: str = ""  # The line of the exception that says most.
    moment: Moment = field(default_factory=Moment)
    program_step: int | None = None
    connected_at: float = field(default_factory=time.time)
    last_seen: float = field(default_factory=time.time)
    job: str | None = None  # The same for the ranks of one run of a job, and for no others.
    rank: int | None = None
    stop: Stop | None = None
    link_stop: int = 0  # The id that the link knows `stop` by.
    last_stop: Stop | None = None
    has_waited: bool = True  # Otherwise `last_stop` is a fault that it has skipped or ended at.
    let_through: bool | None = None  # What was chosen for the update of `last_stop`, once it has been released.
    is_saving: bool = False  # The Save button's request is under way.
    save_error: str = ""  # Why that request failed at `last_stop`.
    plan: Plan = field(default_factory=lambda: Plan("step"))
    until_nan: bool = False
    until_spike: bool = False
    own_sensitivity: float = 1.0  # The one to spikes that it was started with.
    chosen_sensitivity: float | None = None  # The tab's, which the next run of the script has too.
    on_exception: bool = False
    chose_on_exception: bool = False  # The tab has switched it on, so the next run of the script has it too.
    breakpoints: BreakpointTable = field(default_factory=dict)
    watches: list[str] = field(default_factory=list)
    banked_acks: int = 0
    # A stop that another rank was released from before this one got there, and whether it was let through.
    released_from: tuple[Stop, bool] | None = None
    run_key: RunKey = ("", "", "")
    run_counts: Counter[RunKey] = field(default_factory=Counter)
    graphs: dict[RunKey, dict[str, DeviceGraph]] = field(default_factory=dict)
    catalog: Catalog = field(default_factory=Catalog)
    earlier_catalog: Catalog | None = None  # An earlier run's names are accepted before this one has listed them.
    # The files in which an earlier run had breakpoints, with the text that they had then.
    earlier_files: dict[str, Sequence[str]] = field(default_factory=dict)
    framework: Library | None = None  # Its tensors count as this one's, unless they say otherwise.
    first_device: str = ""
    scopes: set[str] = field(default_factory=set)
    sources: SourceManager = field(default_factory=SourceManager)
    hits: Counter[str] = field(default_factory=Counter)
    held: list[Sample] = field(default_factory=list)  # The program may answer for these samples' handles.
    computed: dict[tuple[int, str], Sample] = field(default_factory=dict)  # By frame and name, until a value changes.
    edits: list[Edit] = field(default_factory=list)  # Those made at this stop, which can be undone.
    is_editing: bool = False
    downloads: int = 0  # So many are reading from the program.
    pauses: PauseLog = field(default_factory=PauseLog)
    log: deque[LogLine] = field(default_factory=lambda: deque(maxlen=limits.LOG_LINES))
    logged: int = 0
    notices: dict[str, str] = field(default_factory=dict)
    live: LiveView = field(default_factory=LiveView)
    alerts: dict[str, Alert] = field(default_factory=dict)  # By tensor.
    health: Health = field(default_factory=Health)
    timeline: Timeline = field(default_factory=Timeline)  # The program marks its faults in it.
    plain_stops: deque[Mark] = field(default_factory=lambda: deque(maxlen=MOST_MARKS))  # Each step has at most one.
    timeline_version: int = 0
    orders: Orders | None = None  # As last given to the link.
    breakpoints_version: int = 0
    samples_version: int = 0

    @property
    def name(self) -> str:
        return self.launch.name

    @property
    def step(self) -> int:
        return self.moment.step

    @property
    def can_pause(self) -> bool:
        return self.capabilities.can_pause

    def move_to(self, moment: Moment, program_step: int | None) -> None:
        self.moment, self.program_step = moment, program_step
        if self.capabilities.has_layers:
            self.run_counts[self.run_key] = moment.step + 1

    def keep_handles(self, handles: Collection[int]) -> None:
        """Keep these handles, and let every other expire."""
        kept = frozenset(handles)
        for sample in self.held:
            sample.handle = sample.handle if sample.handle in kept else None
        self.held = [sample for sample in self.held if sample.handle is not None]

    def resolve(self, name: str) -> str | None:
        return self.catalog.resolve(name) or (self.earlier_catalog.resolve(name) if self.earlier_catalog else None)

    def move_breakpoints(self, path: str) -> bool:
        """Move breakpoints with their lines if the file was edited since the earlier run, and return whether it was."""
        earlier, now = self.earlier_files.pop(path, None), self.sources.files[path]
        if earlier is None or earlier == now:
            return False
        moved = moved_lines(earlier, now)
        self.breakpoints = {
            structs.replace(point, line=moved[point.line]) if point.file == path else point: None
            for point in self.breakpoints
            if point.file != path or point.line in moved
        }
        self.breakpoints_version += 1
        return True

    def current_orders(self) -> Orders:
        live, health = self.live.order(), self.health.is_wanted()
        points, watches = tuple(self.breakpoints), tuple(self.watches)
        spikes = self.until_spike, self.chosen_sensitivity
        return Orders(self.plan, points, self.until_nan, live, health, watches, self.on_exception, *spikes)

    def declare(self, info: TensorInfo) -> None:
        self.first_device = self.first_device or info.device
        if self.catalog.add(info, keeps_place=not self.capabilities.has_layers):
            if info.stack and self.capabilities.has_layers:
                self.sources.set_stack(info.name, info.stack)
            scope = info.name
            while (scope := scope.rpartition("/")[0]) and scope not in self.scopes:
                self.scopes.add(scope)
        if self.catalog.overflowed:
            self.notices["tensors"] = NOT_ALL_LISTED

    def device_of(self, info: TensorInfo) -> str:
        """Return a tensor's device. One that has not run yet has none, and is shown on the program's first."""
        return info.device or self.first_device or "cpu"

    def count_run(self, run_key: RunKey) -> None:
        self.run_key = run_key
        if run_key not in self.run_counts and len(self.run_counts) >= limits.RUN_KEYS:
            oldest = next(iter(self.run_counts))
            del self.run_counts[oldest]
            self.graphs.pop(oldest, None)
            self.notices["run_keys"] = f"Only the latest {limits.RUN_KEYS:,} run keys are kept."
        self.run_counts[run_key] += 1

    def write_log(self, moment: Moment, text: str) -> None:
        self.log.append(LogLine(moment.step, text[: limits.EXPRESSION_LENGTH * 2], moment.label()))
        self.logged += 1
