"""The link to one program of the stock client. That client decides nothing, so its orders are carried out here."""

import itertools
import time
import uuid
from collections import Counter

import grpc
from msgspec import structs

from ...engine import intake
from ...engine.debugger import Debugger
from ...engine.link import Capabilities, Client, Link
from ...engine.program import DeviceGraph
from ...protocol.stock_events import RunStart, Value
from ...schema import messages
from ...schema.catalog import STEP_START, TensorInfo, user_line
from ...schema.control import Breakpoint, Orders, Stop
from ...schema.decisions import Decider, Decision, NoValueYet
from ...schema.health import Finding
from ...schema.live import Frame, Section, draw_section
from ...schema.moment import Moment
from ...schema.section_parts import PartChooser
from ...schema.variables import Listing
from ...schema.watch_keys import SUMMARY_OP, watch_of_name
from ...tensors.dtypes import Array
from ...tensors.libraries import OperandInfo
from ...tensors.queries import Answer, Query, answer
from .gates import Gate, Gates
from .graphs import tensor_name
from .values import StockValue, report_of_pill

_RECENT_SHARE = 8  # This part of the store's budget is for the values that a run has sent and no stop has recorded.
_GROWING_RUNS = 5
_NO_GRAPH = "This program sent its graph before TensorBoard started. Restart the program to list its tensors."
# The client files a gate under the address without its suffix, and then looks it up under the whole address.
_SUFFIX = (
    "TensorFlow's client sends no tensors to an address with a suffix. This program pauses between runs, but "
    "breakpoints, conditions and Live cannot see it. Remove the suffix to use them."
)
_NO_EDITS = "Values cannot be set through TensorFlow's stock client: it ignores a tensor sent back to it."


class StockLink(Link):
    """A stand-in for an agent, which meets each value with the breakpoints and sends the engine the same messages."""

    def __init__(self, debugger: Debugger, launch: messages.Launch, client: Client) -> None:
        self.client = client
        self.capabilities = Capabilities(
            can_pause=client == "stock", outlives_detach=True, needs_server=True, why_not_editable=_NO_EDITS
        )
        self.gates = Gates()
        self.ungated: set[Gate] = set()
        self.open_runs = 0
        self.run_index: int | None = None
        self._debugger = debugger
        self._hello = messages.Hello(uuid.uuid4().hex, launch, wait=True)
        self._hits: Counter[Breakpoint] = Counter()
        self._moment = Moment()
        self._numbers = itertools.count(1)  # Stops and handles are numbered from this.
        self._graph_version = self._growing_runs = 0
        self._recent: dict[str, StockValue] = {}
        self._recent_bytes = 0
        self._oversized: tuple[int, Array] | None = None
        self._sections: dict[str, list[Section]] = {}  # Of the Live frame that this run makes.
        self._next_frame = self._frame_due = 0.0
        self._kept = 0
        self._wanted: frozenset[Gate] | None = None
        self._connect()

    def _connect(self) -> None:
        self.program = intake.greet(self._debugger, self, self._hello)
        self._parts = PartChooser(self.program.catalog)
        self.send(self.program.current_orders())

    def tell(self, message: intake.Message) -> None:
        intake.receive(self._debugger, self.program, message)

    def send(self, orders: Orders) -> None:
        self._decider = Decider(orders, self.program.catalog, self._hits, short_names=False)
        self._wanted = None

    def resume(self, stop: int, orders: Orders, let_through: bool) -> None:
        self._oversized = None
        self.send(orders)

    def ask(self, stop: int, handle: int, slicing: str, query: Query, earlier: int | None = None) -> Answer:
        if (held := self._oversized) is None or held[0] != handle or earlier is not None:
            raise ValueError("the program has moved on, and this value was too large to keep")
        return answer(held[1], slicing, query)

    def evaluate(
        self, stop: int, python: str, operands: list[int | Array], infos: list[OperandInfo], keeps: bool
    ) -> str:
        raise ValueError("this tensor is larger than --debugger_memory_mb lets the server keep")

    def list_variables(self, stop: int, frame: int, path: str, start: int) -> Listing:
        return Listing(note="A graph has no variables.")

    def variables(self) -> None:
        """Return None, since a graph has no variables for a condition to read."""

    def info(self, name: str) -> OperandInfo:
        return OperandInfo("tensorflow")

    def operand(self, name: str, back: int, now: Moment) -> tuple[Array, Moment]:
        sample = self._debugger.store.latest(self.program.id, name, back)
        if sample is None or sample.value is None:
            raise NoValueYet(name, back)
        return sample.value, sample.moment

    def wanted_gates(self, for_worker: bool) -> frozenset[Gate]:
        if self._wanted is None:
            tensors, decider = self.program.catalog.tensors, self._decider
            names = [] if decider.is_idle else [*filter(decider.wants, tensors)]
            names += [point.tensor for point in decider.orders.breakpoints if decider.wants(point.tensor)]
            self._wanted = frozenset(map(watch_of_name, [*names, *self._sections])) - self.ungated
        if for_worker:
            # A worker hears of new breakpoints only in replies, so one gate on each device stays open.
            graphs = [graph for run in self.program.graphs.values() for graph in run.values() if graph.gated]
            return self._wanted | {(node, slot, op) for node, _, slot, op in (graph.gated[0] for graph in graphs)}
        return self._wanted

    def is_of_another_process(self, run: RunStart, has_graphs: bool) -> bool:
        """Return whether a new process sent this run. It begins by sending its graphs, and counts its runs anew."""
        if self.run_index is None or not has_graphs:
            return False
        return run.session_run_index <= self.run_index or self.program.link is None

    def start_run(self, run: RunStart, has_graphs: bool, graph_version: int) -> None:
        if self.program.link is None:  # It was given up for lost, and has come back.
            self._connect()
            self.gates.forget_open()
        self._moment = Moment(self._moment.step + (self.run_index is not None))
        self.run_index = run.session_run_index
        self.tell(messages.Progress(self._moment))
        self.tell(intake.RunBegan((",".join(run.input_names), ",".join(run.output_names), ",".join(run.target_nodes))))
        if not has_graphs and not self.program.graphs:
            self.tell(messages.Notice("graph", _NO_GRAPH))
        if run.grpc_path.strip("/"):
            self.tell(messages.Notice("suffix", _SUFFIX))
        self._recent, self._recent_bytes = {}, 0
        self._note_growth(graph_version)
        self._start_frame()

    def _note_growth(self, graph_version: int) -> None:
        self._growing_runs = self._growing_runs + 1 if graph_version > self._graph_version else 0
        self._graph_version = graph_version
        if self._growing_runs == _GROWING_RUNS:
            line = user_line(next(reversed(self.program.sources.stacks.values()), ()))
            text = f"The graph has grown before each of the last {_GROWING_RUNS} runs: ops are being made in the loop."
            point = Breakpoint(STEP_START)
            self.tell(messages.Found(Finding("growing_graph", STEP_START, text, self._moment.step, line, point)))

    def add_graph(self, device: str, graph: DeviceGraph, infos: list[TensorInfo], ungated: set[Gate]) -> None:
        known = self.program.catalog.tensors
        infos = [structs.replace(each, shape=known[each.name].shape) if each.name in known else each for each in infos]
        self.tell(messages.Notice("graph", ""))
        self.tell(messages.Tensors(infos))
        self.tell(intake.GraphSent(device, graph))
        self.ungated -= {(node, slot, op) for node, _, slot, op in graph.gated}
        self.ungated |= ungated
        self._wanted = None

    def pause_at_start(self, context: grpc.ServicerContext) -> None:
        with self._debugger.lock:
            self._wait_out_stop(context)
            self._act(self._decider.at_step_start(self._moment, self), None, context)

    def receive(self, value: Value, context: grpc.ServicerContext) -> None:
        """Take in a value, and return once the op may go on."""
        name = tensor_name(value.gate)
        with self._debugger.lock:
            if self.program.stop:  # It is another worker's.
                self._wait_out_stop(context)
            if name not in self.program.catalog.tensors:
                self.tell(messages.Tensors([TensorInfo(name, "op", dtype=value.dtype, device=value.device)]))
            if value.gate[2] == SUMMARY_OP:
                self.tell(messages.Reported(report_of_pill(name, self._moment, value)))
                return
            seen = StockValue(value, self._moment)
            self._remember(name, seen)
            if name in self._sections:
                self._sections[name] = self._draw(name, seen)
            if name in self._decider.operands():
                self._report(name, seen)
            decision = self._decider.at_tensor(name, self._moment, seen, self)
            if decision.reason or decision.record:
                self._report(name, seen)
            self._act(decision, name, context)

    def end_run(self) -> None:
        with self._debugger.lock:
            self.open_runs -= 1
            if sections := tuple(itertools.chain.from_iterable(self._sections.values())):
                missed = tuple(name for name, drawn in self._sections.items() if not drawn)
                self.tell(messages.Framed(Frame(self._moment.step, sections, missed=missed, kept=self._kept)))
                self._next_frame = self._frame_due
            if not self.open_runs:
                self.tell(intake.RunEnded())

    def _start_frame(self) -> None:
        order, now = self._decider.orders.live, time.monotonic()
        names = [wish.name for wish in order.wishes] if order and now >= self._next_frame else []
        if names or self._sections:
            self._wanted = None
        self._sections = {name: [] for name in names}
        self._parts.begin_frame()
        self._frame_due = now + 1 / order.fps if order else now

    def _draw(self, name: str, seen: StockValue) -> list[Section]:
        order, array, shape = self._decider.orders.live, seen.value.array, seen.value.shape
        if array is None or order is None or name not in self.program.catalog.tensors:
            return [Section(name, shape, note="it has no value to show", moment=self._moment)]
        if order.keep and order.keep.name == name and order.keep.number != self._kept:
            self._kept = order.keep.number
            self._report(name, seen)

        def draw(blank: Section) -> Section:
            part = array if blank.axis is None else array.take(blank.example or 0, blank.axis)
            return draw_section(blank, lambda: part, "unknown" if part.ndim == 2 else self._parts.layout_of(name))

        blanks = self._parts.blanks(order.wishes_for(name), shape, self._moment)
        return [blank if blank.note else draw(blank) for blank in blanks]

    def _remember(self, name: str, seen: StockValue) -> None:
        """Keep a value in case the run stops, so that the ops ahead of the stop can be looked at."""
        replaced = self._recent.pop(name, None)
        self._recent[name] = seen
        self._recent_bytes += seen.size - (replaced.size if replaced else 0)
        while self._recent and self._recent_bytes > self._debugger.store.budget // _RECENT_SHARE:
            self._recent_bytes -= self._recent.pop(next(iter(self._recent))).size

    def _report(self, name: str, seen: StockValue) -> None:
        if seen.is_reported:
            return
        seen.is_reported, handle, array = True, None, seen.value.array
        if array is not None and not self._debugger.store.fits(seen.size):  # It can still be shown while paused.
            self._oversized = (handle := next(self._numbers)), array
        if (info := self.program.catalog.tensors.get(name)) and info.shape != seen.value.shape:
            self.tell(messages.Tensors([structs.replace(info, shape=seen.value.shape)]))
        self.tell(messages.Reported(seen.report(name, handle)))

    def _act(self, decision: Decision, name: str | None, context: grpc.ServicerContext) -> None:
        program = self.program
        for text in decision.logs:
            self.tell(messages.Logged(self._moment, text))
        if decision.reason is None or not self.capabilities.can_pause or program.link is None:
            self._oversized = None
            if decision.is_hit and name:
                self.tell(messages.Progress(self._moment, passed_hits={name: 1}))
            return
        for earlier, seen in self._recent.items():
            self._report(earlier, seen)
        info = program.catalog.tensors.get(name or "")
        stack = info.stack if info else ()
        stop = Stop(next(self._numbers), decision.reason, self._moment.step, decision.text, name, stack)
        self.tell(messages.Stopped(stop, self._oversized[:1] if self._oversized else ()))
        waiting = program.stop
        self._wait_out_stop(context, waiting)
        if waiting and program.stop is waiting and not self._debugger.closed:
            self.tell(messages.Goodbye("lost", "The connection was lost while the program was paused."))

    def _wait_out_stop(self, context: grpc.ServicerContext, own: Stop | None = None) -> None:
        """Wait until the stop is over. gRPC does not wake a handler whose client has gone, hence the timeout."""

        def is_over() -> bool:
            return self.program.stop is None or (own is not None and self.program.stop is not own)

        while not self._debugger.wait_for(is_over, timeout=0.25) and context.is_active():
            pass
