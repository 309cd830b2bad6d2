"""The bodies of the tab's requests and replies. `frontend/src/api/types.ts` is generated from them."""

from typing import Literal

from msgspec import Struct

from ..comparison.result import Outcome, Phase, Side
from ..schema.catalog import Kind, Line
from ..schema.control import Breakpoint, Plan, Stop
from ..schema.health import Checklist, Finding
from ..schema.live import Frame
from ..schema.messages import Examining
from ..schema.origin import RecentStep
from ..schema.timeline import Timeline
from ..schema.variables import Listing
from ..tensors import limits
from ..tensors.packing import Packed
from ..tensors.pictures import Layout
from ..tensors.queries import Answer, Query
from ..tensors.summary import Summary
from .commands import Command
from .link import Capabilities, Client
from .live_frames import LiveSettings
from .program import LogLine, Status
from .video_page import Card


class Changes(Struct):
    """The answer to a long poll: the engine's present version."""

    version: int


class Snippet(Struct):
    """One way to start, as the empty tab shows it."""

    title: str
    language: Literal["python", "shell"]
    code: str


class ProgramRow(Struct):
    """One program in the picker."""

    id: str
    name: str
    client: Client
    status: Status
    step: int
    started: float  # In seconds since 1970.
    arguments: tuple[str, ...]
    job: str | None  # Programs with the same job are the ranks of one group.
    rank: int | None
    waits_for_ranks: tuple[int, ...]  # The paused ranks, for which its next collective op will wait.
    has_origin: bool  # Stopped at a fault that began in this rank, or has ended at one.


class RunRow(Struct, frozen=True):
    """A run recording that was found."""

    id: str
    place: str  # Its folder, from the log directory.
    time: float = 0  # In seconds since 1970.
    command: str = ""
    first_step: int = 0
    steps: int = 0
    problem: str = ""  # Why it cannot be opened.


class RunChoice(Struct, frozen=True, forbid_unknown_fields=True):
    """The two recordings to compare, by their ids."""

    a: str
    b: str
    tolerance: float | None = None


class ComparedCell(Struct, gc=False):
    """One tensor in one step."""

    id: int
    error: float | None  # Null where one run lacks the tensor, or the two cannot be subtracted.


class ComparedRow(Struct):
    """One tensor, by its name in B."""

    name: str
    phase: Phase
    part: int  # The pass within the step.
    cells: list[ComparedCell | None]  # There is one for each step.


class Comparison(Struct):
    """The answer of `tb-debugger diff`, and every tensor's error."""

    outcome: Outcome
    steps: list[int]  # B's numbers.
    rows: list[ComparedRow]  # In execution order.
    first: int | None  # The cell of the first difference.


class CellRequest(Struct, forbid_unknown_fields=True):
    """A request for the two tensors behind a cell."""

    runs: RunChoice
    cell: int


class ComparedPicture(Struct):
    """A part of a tensor as a matrix, whose columns are its last axis."""

    values: Packed  # float64 [rows, columns].
    places: Packed  # The flat index of each value in the tensor.
    shape: tuple[int, ...]


class ComparedTensors(Struct):
    """One tensor of both runs. A picture is null where there is nothing to draw."""

    place: str
    facts: tuple[str, ...]
    a: Side
    b: Side
    picture_a: ComparedPicture | None
    picture_b: ComparedPicture | None
    difference: ComparedPicture | None  # B's minus A's.
    note: str  # Which elements the pictures leave out.


class SavedRow(Struct, frozen=True):
    """One saved stop in the list. Of one whose header cannot be read, only the place and time are known."""

    id: str  # Routes take it as `program`.
    path: str
    place: str  # Its path within the folder that was searched.
    time: float  # In seconds since 1970.
    problem: str = ""  # How it is cut, damaged or too new.
    can_open: bool = False
    name: str = ""  # The program's.
    step: int = 0
    text: str = ""  # Why the program stopped.
    line: Line | None = None
    is_fault: bool = False
    group: str = ""  # The parts that a job's ranks have saved of one stop have the same.
    rank: int | None = None
    ranks: int = 1  # How many the job had.
    has_origin: bool = False


class SavedStops(Struct, frozen=True):
    """The saved stops and the run recordings that were found, newest first."""

    rows: tuple[SavedRow, ...] = ()
    folders: tuple[str, ...] = ()  # Where they were looked for.
    notices: tuple[str, ...] = ()  # What the search has left out.
    runs: tuple[RunRow, ...] = ()
    compared: RunChoice | None = None  # TensorBoard was started to compare these.


class About(Struct):
    """Where a saved stop came from."""

    path: str
    time: float  # In seconds since 1970.
    command: str
    directory: str
    host: str
    versions: dict[str, str]
    recent: tuple[RecentStep, ...]  # Oldest first.
    values: int
    bytes: int


class VideoState(Struct):
    """The state of Live's video."""

    running: bool
    frames: int
    dropped: int
    files: tuple[str, ...]  # Oldest first, earlier videos included. Download with `tab/recording?program=&file=`.
    error: str
    notes: tuple[str, ...]  # Why it is empty, or is no MP4.


class LiveRequest(Struct, forbid_unknown_fields=True):
    """A request for a frame. Frames are captured only while it is sent at least every two seconds."""

    viewer: str  # Any id that stays the same for one tab.
    settings: LiveSettings
    seen: int = 0  # No frame is sent unless the newest is newer than this.
    at: int | None = None  # For scrubbing: this frame, not the newest.
    keep: str | None = None  # The next value of this tensor is to go into its history, whole.


class LiveReply(Struct):
    """A frame, with the range of those that can be scrubbed through."""

    oldest: int
    newest: int  # 0 before the first frame.
    number: int
    frame: Frame | None


class VideoRequest(Struct, forbid_unknown_fields=True):
    """A request to start a video, or to change the settings of the one that runs. None stops it."""

    settings: LiveSettings | None
    cards: tuple[Card, ...] = ()  # Where the sections are on screen. Without these, they are put in a grid.

    def __post_init__(self) -> None:
        if self.settings and not (self.settings.tensors and len(self.cards) <= limits.LIVE_SECTIONS):
            raise ValueError(f"a recording needs 1 to {limits.LIVE_SECTIONS} sections")


class RunKeyRow(Struct):
    """One distinct `Session.run` call, with its count."""

    feeds: str
    fetches: str
    targets: str
    count: int
    current: bool


class Experiments(Struct):
    """Where the command `examine` stands."""

    why_not: str  # Why it would be refused now.
    is_awaited: bool  # It was the latest command, and no checklist has come. Unless the program runs, none will.
    running: Examining | None


class ProgramState(Struct):
    """The state of the program on screen."""

    id: str
    name: str
    client: Client
    status: Status
    detail: str  # The traceback if it failed; why, if it was lost.
    headline: str  # The line of that traceback that says most.
    step: int
    batch: int | None  # The evaluation batch, while the program evaluates.
    part: int  # The pass within the step.
    program_step: int | None  # The framework's own count, where that differs from `step`.
    project: str  # Runs with the same one share their breakpoints.
    seconds_since_seen: float
    capabilities: Capabilities
    stop: Stop | None
    last_stop: Stop | None  # Stays after the program has moved on or ended.
    origin_ranks: tuple[int, ...]  # If the fault of `last_stop` came from other ranks, it began on these.
    has_waited: bool  # Otherwise `last_stop` is a fault that it has skipped or ended at.
    let_through: bool | None  # What was chosen for the update of `last_stop`, once it has been released.
    saving: str  # The progress, while a stop is being saved.
    save_error: str  # Why Save failed at `last_stop`.
    plan: Plan
    last_edit: str  # What Undo would take back.
    last_edit_id: int | None
    until_nan: bool  # Run until NaN is armed.
    until_spike: bool  # Stops at spikes too.
    spike_sensitivity: float
    on_exception: bool
    watches: tuple[str, ...]
    run_keys: tuple[RunKeyRow, ...]
    notices: tuple[str, ...]  # What the debugger cannot see, or has changed. Keep these on screen.
    files: tuple[str, ...]  # The user's own first.
    recording: VideoState | None
    finding_count: int
    has_checklist: bool
    experiments: Experiments
    # Each changes when the route of that name has something new.
    catalog_version: int
    readings_version: int
    source_version: int
    log_version: int
    timeline_version: int


class State(Struct):
    """What the tab fetches at every change. It fetches the rest only when a version in here has moved."""

    version: int
    server: int  # Changes when TensorBoard is restarted.
    address: str | None  # None without --debugger_port.
    snippets: tuple[Snippet, ...]  # How to start, for the empty state.
    memory_used: int
    memory_budget: int
    dropped_values: int
    programs: tuple[ProgramRow, ...]  # The one that connected last is last.
    program: ProgramState | None  # May be a saved stop, which `programs` does not list.
    breakpoints_version: int
    saved_version: int
    can_quit: bool  # This TensorBoard has outlived the program that started it.


class TensorRow(Struct):
    """One tensor in the tree."""

    name: str
    kind: Kind
    op: str
    dtype: str
    shape: tuple[int, ...] | None  # -1 for a size that is not known yet.
    inputs: tuple[str, ...]
    device: str
    layout: Layout
    same_as: str  # A container has only handed on this tensor, which a layer inside it gave.


class Tensors(Struct):
    """A program's tensors in execution order. Scopes are split at `/`, and layers' names also at `.`."""

    rows: tuple[TensorRow, ...]


class SampleRow(Struct):
    """One value in a tensor's history."""

    id: int
    step: int
    when: str  # The step, with its pass or evaluation batch where that matters.
    is_older: bool  # Not of the batch that the program is at.
    dtype: str  # Or "Uninitialized", or "Unsupported" and the type.
    shape: tuple[int, ...]
    summary: Summary | None  # None for strings, and for a large value until a `statistics` query asks.
    unavailable: str | None  # Why there is no value to query.


class Reading(Struct):
    """What the tree shows beside a tensor."""

    hits: int
    latest: SampleRow | None


class Readings(Struct):
    """The readings of all tensors that have one."""

    by_name: dict[str, Reading]


class Details(Struct):
    """What the viewer needs of one tensor."""

    stack: tuple[Line, ...]  # Outermost first.
    history: tuple[SampleRow, ...]  # Oldest first; thinned evenly if long, the latest 200 all there.
    why_not_editable: str | None


class Source(Struct):
    """A source file, with the tensors that each line computes."""

    lines: tuple[str, ...]
    tensors_by_line: dict[int, list[str]]
    executable: tuple[int, ...]  # The lines that can take a breakpoint of their own.


class Files(Struct):
    """Some of the files that the program has loaded, with the user's own first."""

    paths: tuple[str, ...]


class VariablesRequest(Struct, forbid_unknown_fields=True):
    """A request for the variables of a frame of the stop's stack, or with a `path` for the parts of one."""

    stop: int
    frame: int
    path: str = ""
    start: int = 0


class Breakpoints(Struct):
    """A program's breakpoints, in the order they were added."""

    breakpoints: tuple[Breakpoint, ...]


class BreakpointEdit(Struct, forbid_unknown_fields=True):
    """Breakpoints to add and remove. A tensor may have any number. With an empty `tensor`, the server picks it."""

    add: tuple[Breakpoint, ...] = ()
    remove: tuple[Breakpoint, ...] = ()


class Log(Struct):
    """The latest lines of a program's log."""

    lines: tuple[LogLine, ...]
    dropped: int


class WatchEdit(Struct, forbid_unknown_fields=True):
    """A request to replace a program's watch expressions."""

    watches: list[str]


class WatchResult(Struct):
    """One watch expression's result, or the reason why it has none."""

    expression: str
    result: str
    failed: bool
    older: str = ""  # The operands that are not of the batch that the program is at.


class WatchResults(Struct):
    """The results of all watch expressions."""

    results: tuple[WatchResult, ...]


class QueryRequest(Struct, forbid_unknown_fields=True):
    """A question about one value of a history. The sample's id pins the stop that the value came from."""

    sample: int
    query: Query
    slicing: str = ""
    earlier: int | None = None  # With this sample, the question is about the change since then.


class SliceHistoryRequest(Struct, forbid_unknown_fields=True):
    """A request for the statistics of one slice in each of these samples."""

    samples: tuple[int, ...]
    slicing: str


class SliceHistory(Struct):
    """The statistics of one slice in each sample: none if its value is gone, or the slice does not fit it."""

    summaries: list[Summary | None]


class Assignment(Struct, forbid_unknown_fields=True):
    """A request to set a slice of a tensor, at the stop that it names."""

    stop: int
    tensor: str
    slicing: str
    value: str  # An expression.
    sample: int | None = None  # The value on screen. The edit is refused unless that is the latest.
    frame: int | None = None  # The expression's variables are of this frame.


class UndoRequest(Struct, forbid_unknown_fields=True):
    """A request to undo the latest edit at a stop. It is refused if it names another."""

    stop: int
    edit: int | None = None


class StopRequest(Struct, forbid_unknown_fields=True):
    """A request to start saving the stop that it names."""

    stop: int


class ExceptionSwitch(Struct, forbid_unknown_fields=True):
    """Whether an exception that nothing catches is to stop the program."""

    on: bool


class SpikeSensitivity(Struct, forbid_unknown_fields=True):
    """How readily a jump counts as a spike: 2 fires on half the excess, and 0.5 needs twice the excess."""

    sensitivity: float


class ExampleRequest(Struct, forbid_unknown_fields=True):
    """A request for one of the examples behind a stop's fault, counted from the worst."""

    stop: int
    position: int = 0


class ExamplePicture(Struct):
    """An example as an image."""

    planes: Packed  # float32 [channels, rows, columns]. In a large image, each cell is the peak of a block.
    height: int
    width: int
    black: float
    white: float


class ShownExample(Struct):
    """One row of the batch, as the origin card shows it."""

    label: str = ""
    unavailable: str = ""  # Why there is nothing more.
    sample: int | None = None
    slicing: str = ""  # The slice that picks the example out of the sample.
    shape: tuple[int, ...] = ()
    summary: Summary | None = None
    first_bad: tuple[int, ...] | None = None
    picture: ExamplePicture | None = None
    values: tuple[str, ...] = ()  # A run of its elements in row-major order, with the first bad one among them.
    start: int = 0  # Where that run begins.


class QuitRequest(Struct, forbid_unknown_fields=True):
    """A request to end a TensorBoard that has outlived the program that started it."""


class HealthRow(Struct):
    """One layer's measures, with an entry for each sampled step in each series."""

    layer: str
    activation_scale: list[float | None]  # Root mean square of the output.
    zeros: list[float | None]  # Share of the output.
    gradient_norm: list[float | None]  # Over the layer's weights.
    update_ratio: list[float | None]  # Norm of the update over norm of the weights.
    nonfinite: list[bool]


class HealthReply(Struct):
    """The Health view. The program is sampled only while it is asked for at least every three seconds."""

    steps: tuple[int, ...]
    rows: tuple[HealthRow, ...]  # In execution order.
    findings: tuple[Finding, ...]
    checklist: Checklist | None  # Of the latest experiments.
    unsupported: str | None


class Done(Struct):
    """The answer to a request that has nothing to return."""


class Refusal(Struct, omit_defaults=True):
    """The body of every 4xx reply. 409 means that the command answered a stop that is over."""

    error: str
    needs_token: bool = False


# Every route under `tab/`: the body it takes (None for a GET) and its reply. All take `?program=ID`;
# without it they use the program that connected last.
ROUTES: dict[str, tuple[type[Struct] | None, type[Struct]]] = {
    "changes": (None, Changes),  # ?after=VERSION waits up to 20 s for another version.
    "state": (None, State),
    "tensors": (None, Tensors),
    "readings": (None, Readings),
    "details": (None, Details),  # ?tensor=NAME, or =EXPRESSION, whose variables are those of ?frame=
    "source": (None, Source),  # ?file=PATH
    "breakpoints": (None, Breakpoints),
    "log": (None, Log),
    "watches": (None, WatchResults),  # ?frame=PLACE
    "files": (None, Files),  # ?text=TEXT
    "health": (None, HealthReply),
    "timeline": (None, Timeline),  # Its marks have the findings, and stops of every kind.
    "saved": (None, SavedStops),
    "about": (None, About),
    "command": (Command, Done),
    "edit_breakpoints": (BreakpointEdit, Done),
    "edit_watches": (WatchEdit, Done),
    "assign": (Assignment, Done),
    "undo": (UndoRequest, Done),
    "variables": (VariablesRequest, Listing),
    "slice_history": (SliceHistoryRequest, SliceHistory),
    "stop_on_exceptions": (ExceptionSwitch, Done),
    "set_spike_sensitivity": (SpikeSensitivity, Done),
    "save": (StopRequest, Done),
    "quit": (QuitRequest, Done),
    "example": (ExampleRequest, ShownExample),
    "record": (VideoRequest, Done),
    "query": (QueryRequest, Answer),
    "live": (LiveRequest, LiveReply),
    "compare": (RunChoice, Comparison),
    "compared_tensors": (CellRequest, ComparedTensors),
}
# The routes that reply in MessagePack, which carries bytes; the rest in JSON, where a non-finite number is null.
BINARY_ROUTES = frozenset({"query", "live", "example", "compared_tensors"})
