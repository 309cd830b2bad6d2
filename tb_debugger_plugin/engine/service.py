"""The service that the tab's routes call. It finds the program, takes the engine's lock and renews leases."""

from contextlib import suppress
from functools import partial
from typing import Any

from ..schema.timeline import Timeline
from ..schema.variables import Listing
from ..tensors.names import COMPUTED
from ..tensors.queries import Answer
from . import bodies, commands, editing, examples, inspection, saving, views
from .archive import SAVED_PREFIX, Archive
from .calculator import Calculator
from .comparisons import Comparisons
from .debugger import Debugger
from .live_service import LiveService
from .program import Program
from .store import Sample
from .tab_activity import TabActivity

_LONG_POLL_SECONDS = 20
_SOURCE_SECONDS = 3
# The methods of these routes take no program, and those of the next take its name, as there may be none yet.
_OF_NO_PROGRAM = ("changes", "saved", "quit", "query", "slice_history", "compare", "compared_tensors")
_BY_NAME = ("state", "breakpoints", "edit_breakpoints")


class Service:
    """A method for each route. `wanted` is a program's id or name, a saved stop's id, or None for the latest."""

    def __init__(
        self, debugger: Debugger, archive: Archive, tabs: TabActivity, address: str | None, logdir: str
    ) -> None:
        self.debugger = debugger
        self._archive, self._tabs = archive, tabs
        self._address = address
        live = LiveService(debugger, logdir)
        self.live, self.record, self.video_file = live.live, live.record, live.video_file
        comparisons = Comparisons(archive.path_of_run)
        self.compare, self.compared_tensors = comparisons.compare, comparisons.compared_tensors
        self.command = partial(commands.run, debugger)
        self.assign = partial(editing.assign, debugger)
        self.undo = partial(editing.undo, debugger)
        self.save = partial(saving.start, debugger, archive)
        self.example = partial(examples.show, debugger)

    def call(self, route: str, wanted: str | None, *given: object) -> Any:
        """Call a route's method with the program that is wanted, and with the request's body or parameters."""
        method = getattr(self, route)
        if route in _OF_NO_PROGRAM:
            return method(*given)
        if route in _BY_NAME:
            return method(wanted, *given)
        if (program := self.find(wanted)) is None:
            raise ValueError("no program has connected yet")
        return method(program, *given)

    def find(self, wanted: str | None) -> Program | None:
        """Find a program. That may read a saved stop from disk, so the caller does not hold the engine's lock."""
        if wanted and wanted.startswith(SAVED_PREFIX):
            return self._archive.open(wanted)
        return self.debugger.find(wanted) or self._archive.featured()

    def sample(self, sample_id: int) -> Sample:
        with self.debugger.lock:
            if (sample := self.debugger.store.get(sample_id) or self.debugger.saved_store.get(sample_id)) is None:
                raise ValueError("that value has been dropped from memory")
            return sample

    def changes(self, seen: int) -> bodies.Changes:
        self._tabs.note_visit()
        self.debugger.wait_for(lambda: self.debugger.version != seen, _LONG_POLL_SECONDS)
        return bodies.Changes(self.debugger.version)

    def state(self, wanted: str | None) -> bodies.State:
        self._tabs.note_visit()
        program = None
        with suppress(ValueError):  # A tab may still name a program of an earlier TensorBoard, or a removed stop.
            program = self.find(wanted)
        program = program or self.find(None)
        with self.debugger.lock:
            return views.state(self.debugger, program, self._address, self._archive.version, self._tabs.may_quit)

    def saved(self) -> bodies.SavedStops:
        self._tabs.note_visit()
        return self._archive.listing()

    def about(self, program: Program) -> bodies.About:
        return self._archive.about(program.id)

    def tensors(self, program: Program) -> bodies.Tensors:
        with self.debugger.lock:
            return views.tensors(program)

    def readings(self, program: Program) -> bodies.Readings:
        with self.debugger.lock:
            return views.readings(self.debugger, program)

    def details(self, program: Program, tensor: str, frame: int | None = None) -> bodies.Details:
        if tensor.startswith(COMPUTED) and tensor not in program.catalog.tensors:
            history = Calculator(self.debugger, program, frame).history(tensor.removeprefix(COMPUTED))
            with self.debugger.lock:
                return bodies.Details((), views.sample_rows(program, history), "Only a listed tensor can be set.")
        with self.debugger.lock:
            return views.details(self.debugger, program, tensor)

    def source(self, program: Program, file: str) -> bodies.Source:
        with self.debugger.lock:
            if file not in program.sources.files and program.link and program.capabilities.sends_sources:
                program.link.request_source(file)
                self.debugger.wait_for(lambda: file in program.sources.files, _SOURCE_SECONDS)
            return views.source(program, file)

    def files(self, program: Program, text: str) -> bodies.Files:
        return bodies.Files(tuple(link.find_files(text)) if (link := program.link) else ())

    def variables(self, program: Program, asked: bodies.VariablesRequest) -> Listing:
        return Calculator(self.debugger, program, asked.frame).listing(asked.stop, asked.path, asked.start)

    def breakpoints(self, wanted: str | None) -> bodies.Breakpoints:
        program = self.find(wanted)
        with self.debugger.lock:
            return bodies.Breakpoints(tuple(program.breakpoints if program else self.debugger.default_breakpoints))

    def log(self, program: Program) -> bodies.Log:
        with self.debugger.lock:
            return bodies.Log(tuple(program.log), program.logged - len(program.log))

    def watches(self, program: Program, frame: int | None = None) -> bodies.WatchResults:
        calculator = Calculator(self.debugger, program, frame)
        results = []
        for text in program.watches:
            try:
                shown, older = calculator.show(text)
                results.append(bodies.WatchResult(text, shown, False, older))
            except ValueError as error:
                results.append(bodies.WatchResult(text, str(error), True))
        return bodies.WatchResults(tuple(results))

    def health(self, program: Program) -> bodies.HealthReply:
        with self.debugger.lock:
            program.health.want()
            self.debugger.send_orders(program, only_views=True)
            return views.health(program)

    def timeline(self, program: Program) -> Timeline:
        with self.debugger.lock:
            return views.timeline(program)

    def edit_breakpoints(self, wanted: str | None, edit: bodies.BreakpointEdit) -> None:
        commands.edit_breakpoints(self.debugger, self.find(wanted), edit.add, frozenset(edit.remove).__contains__)

    def edit_watches(self, program: Program, edit: bodies.WatchEdit) -> None:
        commands.set_watches(self.debugger, program, edit.watches)

    def stop_on_exceptions(self, program: Program, switch: bodies.ExceptionSwitch) -> None:
        commands.stop_on_exceptions(self.debugger, program, switch.on)

    def set_spike_sensitivity(self, program: Program, asked: bodies.SpikeSensitivity) -> None:
        commands.set_spike_sensitivity(self.debugger, program, asked.sensitivity)

    def quit(self, asked: bodies.QuitRequest) -> None:
        self._tabs.quit()

    def query(self, asked: bodies.QueryRequest) -> Answer:
        earlier = None if asked.earlier is None else self.sample(asked.earlier)
        return inspection.ask(self.debugger, self.sample(asked.sample), asked.slicing, asked.query, earlier)

    def slice_history(self, asked: bodies.SliceHistoryRequest) -> bodies.SliceHistory:
        with self.debugger.lock:
            samples = [self.debugger.store.get(each) for each in asked.samples]
        return bodies.SliceHistory(inspection.summaries(self.debugger, samples, asked.slicing))
