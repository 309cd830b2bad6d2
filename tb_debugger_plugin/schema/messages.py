"""The messages between a program and the engine. Every link hands the engine the same ones."""

from typing import Literal, TypeAlias

from msgspec import Struct

from ..tensors.libraries import OperandInfo
from ..tensors.packing import Packed
from ..tensors.queries import Answer, Query
from .catalog import TensorInfo
from .control import Breakpoint, Orders, Stop
from .health import Checklist, Finding, HealthSample, Rule
from .live import Frame
from .moment import Moment
from .timeline import Timeline
from .value_report import Report
from .variables import Listing


class Launch(Struct, frozen=True):
    """What tells one run from another, and says whose breakpoints it takes over."""

    name: str
    project: str = ""  # Runs with the same one are restarts of each other. It is usually the script's full path.
    arguments: tuple[str, ...] = ()
    started: float = 0.0  # In seconds since 1970. With 0, the engine takes the time of connecting.


class Hello(Struct, tag=True):
    """The agent's first message on each connection."""

    identity: str  # Stays the same when a program reconnects.
    launch: Launch
    client: Literal["native", "beholder"] = "native"
    wait: bool = False
    until_nan: bool = False
    # What an earlier TensorBoard had asked for, so that a restarted one can take it up.
    breakpoints: tuple[Breakpoint, ...] = ()
    watches: tuple[str, ...] = ()
    on_exception: bool = False
    until_spike: bool = False
    chosen_sensitivity: float | None = None
    own_sensitivity: float = 1.0  # The one to spikes that the program was started with.


class Joined(Struct, tag=True):
    """The news that the program is one rank of a distributed job."""

    job: str
    rank: int


class Tensors(Struct, tag=True):
    """The tensors that are new, or whose descriptions have changed."""

    infos: list[TensorInfo]


class SourceFile(Struct, tag=True):
    """The text of a file that a stack names."""

    path: str
    lines: list[str]


class Progress(Struct, tag=True):
    """How far the running program has come."""

    moment: Moment
    program_step: int | None = None
    passed_hits: dict[str, int] = {}  # By tensor, the new hits of breakpoints that did not stop the program.


class Reported(Struct, tag=True):
    """One more value for a tensor's history."""

    report: Report


class Stopped(Struct, tag=True):
    """The news that the program waits. It has reported the stop's values already."""

    stop: Stop  # Its id is the program's own, which every request and the `Resume` must repeat.
    handles: tuple[int, ...] = ()  # The program answers for these at this stop. All others have expired.
    waits: bool = True  # Without this it only tells of a fault that it skips or ends at, and needs no `Resume`.


class Left(Struct, tag=True):
    """The news that the program has left a stop by itself, on a signal."""

    stop: int
    is_terminating: bool = False  # The signal was SIGTERM, so the program will not pause again unless told to.


class Logged(Struct, tag=True):
    """The text that a log point has printed."""

    moment: Moment
    text: str


class Notice(Struct, tag=True):
    """A text that the tab keeps on screen until a notice with the same key and no text withdraws it."""

    key: str
    text: str


class Framed(Struct, tag=True):
    """The next frame for Live."""

    frame: Frame


class Sampled(Struct, tag=True):
    """Health's measures of one step."""

    sample: HealthSample


class Found(Struct, tag=True):
    """A Health finding, which replaces one with the same key."""

    finding: Finding
    holds: bool = True  # Without this, it is withdrawn.


class Examining(Struct, tag=True):
    """The news that an experiment has begun."""

    rule: Rule
    done: int  # So many have come before it.
    count: int


class Checked(Struct, tag=True):
    """The outcome of the experiments, which replaces an earlier one. Their findings have been sent already."""

    checklist: Checklist


class Charted(Struct, tag=True):
    """The program's timeline, which replaces the earlier one."""

    timeline: Timeline


class Reply(Struct, tag=True):
    """The answer to the request with the same id."""

    id: int
    result: Answer | str | list[str] | None = None
    error: str | None = None
    is_index_error: bool = False
    report: Report | None = None
    listing: Listing | None = None


class Goodbye(Struct, tag=True):
    """The last message on a connection."""

    status: Literal["ended", "failed", "detached", "lost"]
    detail: str = ""
    headline: str = ""  # The one line of an exception that says most.


class Welcome(Struct, tag=True):
    """The engine's answer to `Hello`."""

    orders: Orders
    url: str  # The address of the tab.


class NewOrders(Struct, tag=True):
    """Orders that replace the program's, and do not release it from a stop."""

    orders: Orders


class Resume(Struct, tag=True):
    """The release of the program from the stop that it names, and from no other."""

    stop: int
    orders: Orders
    let_through: bool = False  # Only with this is a known-bad update applied.


class SendSource(Struct, tag=True):
    """A request for the `SourceFile` of a library, which a program does not send unasked."""

    path: str


class FindFiles(Struct, tag=True):
    """A request for the paths of the program's loaded files that hold this text. It needs no stop."""

    id: int
    text: str


class Ask(Struct, tag=True):
    """A question about a value that has stayed in the program."""

    id: int
    stop: int
    handle: int
    slicing: str
    query: Query
    earlier: int | None = None  # With this handle, the question is about the change since that value.


class Evaluate(Struct, tag=True):
    """A request for an expression whose operands are too large to bring out of the program."""

    id: int
    stop: int
    expression: str  # With placeholders for its operands.
    operands: list[int | Packed]  # There is a handle or a value for each of them.
    infos: list[OperandInfo]
    keeps: bool = False  # Answer with a report of the result, in place of a line of text.


class ListVariables(Struct, tag=True):
    """A request for the variables of a frame of the stop's stack, or with a `path` for the parts of one of them."""

    id: int
    stop: int
    frame: int
    path: str
    start: int


class ReadVariable(Struct, tag=True):
    """A request for a report of the first value along the path. The reply has none if there is no such variable."""

    id: int
    stop: int
    frame: int
    path: str


class Assign(Struct, tag=True):
    """A request to set a slice of a tensor."""

    id: int
    stop: int
    name: str
    slicing: str
    value: Packed


class Save(Struct, tag=True):
    """A request to save the stop, answered with its folder. Meanwhile the notice `saving` gives the progress."""

    id: int
    stop: int
    # Without `--save`, a program on this `host` uses this `folder`, which is where TensorBoard will find the stop.
    folder: str = ""
    host: str = ""


Request: TypeAlias = Ask | Evaluate | ListVariables | ReadVariable | Assign | Save
ToProgram: TypeAlias = Welcome | NewOrders | Resume | SendSource | FindFiles | Request
Event: TypeAlias = (
    Joined | Tensors | SourceFile | Progress | Reported | Stopped | Left | Logged | Notice | Framed | Sampled | Found
    | Examining | Checked | Charted | Goodbye
)  # fmt: skip
ToServer: TypeAlias = Hello | Reply | Event
