"""One attached process, as the server knows it."""

import time
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeAlias

from msgspec import Struct

from ..schema.catalog import Catalog, TensorInfo
from ..schema.control import Breakpoint, Orders, Plan, Stop
from ..tensors import limits
from ..tensors.dtypes import Array
from ..tensors.queries import Answer, Query
from .alerts import Alerts
from .health import Health
from .live import LiveView
from .pauses import PauseLog, RunKey
from .sources import SourceManager
from .store import Sample

# `summaries` is the stock client on the port that only collects numeric summaries.
Client: TypeAlias = Literal["native", "stock", "beholder", "summaries"]
Status: TypeAlias = Literal["running", "paused", "between_runs", "detached", "ended", "failed", "lost"]
BreakpointTable: TypeAlias = dict[tuple[str, str], Breakpoint]  # By tensor and action.


class Door(Protocol):
    """How the engine reaches a program. `send` and `resume` must not block; the others may."""

    def send(self, orders: Orders) -> None: ...
    def resume(self, stop: Stop, orders: Orders, skip_update: bool) -> None: ...
    def ask(self, handle: int, slicing: str, query: Query) -> Answer: ...
    def evaluate(self, expression: str, step: int, operands: list[int | Array]) -> str: ...
    def assign(self, name: str, slicing: str, value: Array) -> None: ...


class LogLine(Struct, frozen=True):
    step: int
    text: str


@dataclass(frozen=True)
class DeviceGraph:
    graph_def: bytes
    gated: list[tuple[str, str, int, str]]  # Node, op type, slot, debug op.


@dataclass(eq=False)
class Program:
    id: str
    name: str
    client: Client
    door: Door | None = None
    identity: str | None = None  # Our own client's, which it keeps when it reconnects.
    status: Status = "running"
    detail: str = ""  # The exception, if it failed; why, if it was lost.
    step: int = 0
    last_seen: float = field(default_factory=time.time)
    job: str | None = None
    rank: int | None = None
    stop: Stop | None = None
    last_stop: Stop | None = None
    plan: Plan = field(default_factory=lambda: Plan("step"))
    guard: bool = False
    breakpoints: BreakpointTable = field(default_factory=dict)
    watches: list[str] = field(default_factory=list)
    banked_acks: int = 0
    # A stop that another rank was released from before this one got there, and whether to skip the update.
    released_from: tuple[Stop, bool] | None = None
    run_key: RunKey = ("", "", "")
    run_counts: Counter[RunKey] = field(default_factory=Counter)
    graphs: dict[RunKey, dict[str, DeviceGraph]] = field(default_factory=dict)
    catalog: Catalog = field(default_factory=Catalog)
    first_device: str = ""
    scopes: set[str] = field(default_factory=set)
    sources: SourceManager = field(default_factory=SourceManager)
    hits: Counter[str] = field(default_factory=Counter)
    held: list[Sample] = field(default_factory=list)  # Samples whose handles hold until the program resumes.
    pauses: PauseLog = field(default_factory=PauseLog)
    log: deque[LogLine] = field(default_factory=lambda: deque(maxlen=limits.LOG_LINES))
    logged: int = 0
    notices: dict[str, str] = field(default_factory=dict)
    live: LiveView = field(default_factory=LiveView)
    alerts: Alerts = field(default_factory=Alerts)
    health: Health = field(default_factory=Health)
    orders: Orders | None = None  # As last given to the door.
    breakpoints_version: int = 0
    samples_version: int = 0

    @property
    def can_pause(self) -> bool:
        return self.client in ("native", "stock")

    def current_orders(self) -> Orders:
        points = tuple(self.breakpoints.values())
        return Orders(self.plan, points, self.guard, self.live.order(), self.health.is_wanted())

    def declare(self, info: TensorInfo) -> None:
        self.first_device = self.first_device or info.device
        if self.catalog.add(info):
            if info.stack and self.client != "stock":
                self.sources.set_stack(info.name, info.stack)
            scope = info.name
            while (scope := scope.rpartition("/")[0]) and scope not in self.scopes:
                self.scopes.add(scope)
        if self.catalog.overflowed:
            self.notices["tensors"] = (
                f"Some tensors are not listed: the limits are {limits.TENSORS_PER_PROGRAM:,} tensors "
                f"and {limits.NAME_LENGTH:,} characters in a name."
            )

    def device_of(self, info: TensorInfo) -> str:
        """A tensor that has not run yet has none, and is shown on the program's first."""
        return info.device or self.first_device or "cpu"

    def count_run(self, run_key: RunKey) -> None:
        self.run_key = run_key
        if run_key not in self.run_counts and len(self.run_counts) >= limits.RUN_KEYS:
            oldest = next(iter(self.run_counts))
            del self.run_counts[oldest]
            self.graphs.pop(oldest, None)
            self.notices["run_keys"] = f"Only the latest {limits.RUN_KEYS:,} run keys are kept."
        self.run_counts[run_key] += 1

    def write_log(self, step: int, text: str) -> None:
        self.log.append(LogLine(step, text[: limits.EXPRESSION_LENGTH * 2]))
        self.logged += 1
