"""One stock-client program. The client decides nothing, so its orders are carried out here."""

import time
from collections import Counter

import grpc
from msgspec import structs

from ...engine.debugger import Debugger
from ...engine.program import Client, DeviceGraph
from ...protocol.stock_events import RunStart, Value
from ...schema.catalog import STEP_START, TensorInfo, user_line
from ...schema.control import Breakpoint, Orders, Plan, Stop
from ...schema.decisions import Decider, NoValueYet, Verdict
from ...schema.health import Finding
from ...schema.live import BATCHED_KINDS, Frame, Section, draw_section
from ...schema.watch_keys import SUMMARY_OP, watch_of_name
from ...tensors.dtypes import Array
from ...tensors.queries import Answer, Query, answer
from .gates import Gate, Gates
from .graphs import tensor_name
from .values import StockValue, sample_of_pill

_RECENT_SHARE = 8  # Of the store's budget, for the values that the run has sent and no stop has recorded.
_GROWING_RUNS = 5
_NO_GRAPH = "This program sent its graph before TensorBoard started. Restart the program to list its tensors."
# The client files a gate under the address without its suffix, and then looks it up under the whole address.
_SUFFIX = (
    "TensorFlow's client sends no tensors to an address with a suffix. This program pauses between runs, but "
    "breakpoints, conditions and Live cannot see it. Remove the suffix to use them."
)


class StockDoor:
    def __init__(self, debugger: Debugger, name: str, client: Client) -> None:
        self._debugger = debugger
        self.program = debugger.connect(name, client, self)
        self.gates = Gates()
        self.ungated: set[Gate] = set()
        self.open_runs = 0
        self._hits: Counter[Breakpoint] = Counter()
        self._run_index: int | None = None
        self._graph_version = self._growing_runs = 0
        self._recent: dict[str, StockValue] = {}
        self._recent_bytes = 0
        self._oversized: Array | None = None
        self._sections: dict[str, Section | None] = {}  # Of the Live frame that this run makes.
        self._next_frame = self._frame_due = 0.0
        self._wanted: frozenset[Gate] | None = None
        self.send(self.program.current_orders())

    def send(self, orders: Orders) -> None:
        self._decider = Decider(orders, self.program.catalog, self._hits, short_names=False)
        self._wanted = None

    def resume(self, stop: Stop, orders: Orders, skip_update: bool) -> None:
        self._oversized = None
        self.send(orders)

    def ask(self, handle: int, slicing: str, query: Query) -> Answer:
        if (array := self._oversized) is None:
            raise ValueError("the program has moved on, and this value was too large to keep")
        return answer(array, slicing, query)

    def evaluate(self, expression: str, step: int, operands: list[int | Array]) -> str:
        raise ValueError("this tensor is larger than --debugger_memory_mb lets the server keep")

    def assign(self, name: str, slicing: str, value: Array) -> None:
        raise ValueError("the stock client ignores a tensor sent back to it")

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

    def start_run(self, run: RunStart, has_graphs: bool, graph_version: int) -> None:
        program = self.program
        first = self._run_index is None or program.door is None
        # The index counts the runs of one process, so one that goes back, with graphs, is a new process.
        if first or (has_graphs and run.session_run_index <= (self._run_index or 0)):
            if self._run_index is not None:
                self._debugger.disconnect(program, "running")
                program.door, program.plan, program.last_stop = self, Plan("step"), None
                program.banked_acks, self._debugger.first_acks = self._debugger.first_acks, 0
                self._debugger.make_latest(program)
            program.step = 0
            self._hits.clear()
            self.gates.forget_open()
            self._debugger.send_orders(program)
        else:
            program.step += 1
        self._run_index = run.session_run_index
        program.count_run((",".join(run.input_names), ",".join(run.output_names), ",".join(run.target_nodes)))
        program.status = "detached" if program.plan.mode == "detach" else "running"
        program.last_seen = time.time()
        if not has_graphs and not program.graphs:
            program.notices["graph"] = _NO_GRAPH
        if run.grpc_path.strip("/"):
            program.notices["suffix"] = _SUFFIX
        self._recent, self._recent_bytes = {}, 0
        self._note_growth(graph_version)
        self._start_frame()
        self._debugger.touch()

    def _note_growth(self, graph_version: int) -> None:
        self._growing_runs = self._growing_runs + 1 if graph_version > self._graph_version else 0
        self._graph_version = graph_version
        if self._growing_runs == _GROWING_RUNS:
            newest = next(reversed(self.program.sources.stacks.values()), ())
            text = f"The graph has grown before each of the last {_GROWING_RUNS} runs: ops are being made in the loop."
            step, point = self.program.step, Breakpoint(STEP_START)
            self.program.health.find(Finding("growing_graph", STEP_START, text, step, user_line(newest), point))

    def add_graph(self, device: str, graph: DeviceGraph, infos: list[TensorInfo], ungated: set[Gate]) -> None:
        program = self.program
        program.graphs.setdefault(program.run_key, {})[device] = graph
        program.notices.pop("graph", None)
        for info in infos:
            known = program.catalog.tensors.get(info.name)
            program.declare(structs.replace(info, shape=known.shape) if known else info)
        self.ungated -= {(node, slot, op) for node, _, slot, op in graph.gated}
        self.ungated |= ungated
        self._wanted = None

    def pause_at_start(self, context: grpc.ServicerContext) -> None:
        with self._debugger.lock:
            self._wait_out_stop(context)
            self._act(self._decider.at_step_start(self.program.step, self._operand), None, context)

    def receive(self, value: Value, context: grpc.ServicerContext) -> None:
        """Returns once the op may go on."""
        program, name = self.program, tensor_name(value.gate)
        with self._debugger.lock:
            if program.stop:  # Another worker's.
                self._wait_out_stop(context)
            if name not in program.catalog.tensors:
                program.declare(TensorInfo(name, "op", dtype=value.dtype, device=value.device))
            if value.gate[2] == SUMMARY_OP:
                self._debugger.record(program, sample_of_pill(program.id, name, program.step, value))
                return
            seen = StockValue(value, program.step)
            self._remember(name, seen)
            if name in self._sections:
                self._sections[name] = self._draw(name, value)
            if name in self._decider.operands():
                self._record(name, seen)
            verdict = self._decider.at_tensor(name, program.step, seen, self._operand)
            if verdict.reason or verdict.record:
                self._record(name, seen)
            self._act(verdict, name, context)

    def end_run(self) -> None:
        with self._debugger.lock:
            program = self.program
            self.open_runs -= 1
            program.last_seen = time.time()
            if sections := tuple(section for section in self._sections.values() if section):
                program.live.add(Frame(program.step, sections))
                self._next_frame = self._frame_due
            if program.status == "running" and not self.open_runs:
                program.status = "between_runs"
            self._debugger.touch()

    def _start_frame(self) -> None:
        order, now = self._decider.orders.live, time.monotonic()
        names = order.tensors if order and now >= self._next_frame else ()
        if names or self._sections:
            self._wanted = None
        self._sections = dict.fromkeys(names)
        self._frame_due = now + 1 / order.fps if order else now

    def _draw(self, name: str, value: Value) -> Section:
        order, array, info = self._decider.orders.live, value.array, self.program.catalog.tensors.get(name)
        if array is None or order is None or info is None:
            return Section(name, value.shape, note="it has no value to show")
        if info.kind in BATCHED_KINDS and array.ndim > 1 and len(array):
            array = array[min(order.batch_element, len(array) - 1)]
        layout = "unknown" if array.ndim == 2 else info.layout
        return draw_section(name, value.shape, lambda: array, layout, order.show_all)

    def _remember(self, name: str, seen: StockValue) -> None:
        """Kept in case the run stops, so that the ops ahead of the stop can be looked at."""
        replaced = self._recent.pop(name, None)
        self._recent[name] = seen
        self._recent_bytes += seen.size - (replaced.size if replaced else 0)
        while self._recent and self._recent_bytes > self._debugger.store.budget // _RECENT_SHARE:
            self._recent_bytes -= self._recent.pop(next(iter(self._recent))).size

    def _record(self, name: str, seen: StockValue) -> None:
        if seen.recorded:
            return
        seen.recorded = True
        program, sample = self.program, seen.sample(self.program.id, name)
        if (info := program.catalog.tensors.get(name)) and info.shape != sample.shape:
            program.catalog.tensors[name] = structs.replace(info, shape=sample.shape)  # Keeps its place.
            program.catalog.version += 1
        self._debugger.record(program, sample)
        if not self._debugger.store.fits(seen.size):  # Too large to keep, but it can be shown while paused.
            for earlier in program.held:
                earlier.handle = None
            self._oversized, sample.handle, program.held = seen.value.array, 1, [sample]

    def _operand(self, name: str, back: int) -> Array:
        sample = self._debugger.store.latest(self.program.id, name, back)
        if sample is None or sample.value is None:
            raise NoValueYet(name, back)
        return sample.value

    def _act(self, verdict: Verdict, name: str | None, context: grpc.ServicerContext) -> None:
        program, debugger = self.program, self._debugger
        for text in verdict.logs:
            program.write_log(program.step, text)
        if verdict.reason is None or not program.can_pause or program.door is None:
            if program.held:
                self._oversized, program.held[0].handle, program.held = None, None, []
            return
        with debugger.changing():
            for earlier, seen in self._recent.items():
                self._record(earlier, seen)
            info = program.catalog.tensors.get(name or "")
            stack = info.stack if info else ()
            debugger.pause(
                program, Stop(debugger.new_stop_id(), verdict.reason, program.step, verdict.text, name, stack)
            )
        stop = program.stop
        self._wait_out_stop(context, stop)
        if stop and program.stop is stop and not debugger.closed:
            with debugger.changing():
                debugger.disconnect(program, "lost", "The connection was lost while the program was paused.")

    def _wait_out_stop(self, context: grpc.ServicerContext, own: Stop | None = None) -> None:
        """gRPC does not wake a handler whose client has gone, hence the timeout."""

        def is_over() -> bool:
            return self.program.stop is None or (own is not None and self.program.stop is not own)

        while not self._debugger.wait_for(is_over, timeout=0.25) and context.is_active():
            pass
