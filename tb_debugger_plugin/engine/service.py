"""The service that the tab's routes call. It finds the program, takes the engine's lock and renews leases."""

from contextlib import suppress

from ..schema.timeline import Timeline
from ..schema.variables import Listing
from ..tensors.names import COMPUTED
from ..tensors.queries import Answer
from . import commands, editing, examples, inspection, saving, shapes, views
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


class Service:
    """A method for each route. `wanted` is a program's id or name, a saved stop's id, or None for the latest."""

    def __init__(
        self, debugger: Debugger, archive: Archive, tab_activity: TabActivity, address: str | None, logdir: str
    ) -> None:
        self.debugger = debugger
        self._archive, self._tab_activity = archive, tab_activity
        self._address = address
        live = LiveService(debugger, self._program, logdir)
        self.live, self.record, self.video_file = live.live, live.record, live.video_file
        comparisons = Comparisons(archive.path_of_run)
        self.compare, self.compared_tensors = comparisons.compare, comparisons.compared_tensors

    def find(self, wanted: str | None) -> Program | None:
        """Find a program. That may read a saved stop from disk, so the caller does not hold the engine's lock."""
        if wanted and wanted.startswith(SAVED_PREFIX):
            return self._archive.open(wanted)
        with self.debugger.lock:
            program = self.debugger.find(wanted)
        return program or self._archive.featured()

    def _program(self, wanted: str | None) -> Program:
        if (program := self.find(wanted)) is None:
            raise ValueError("no program has connected yet")
        return program

    def sample(self, sample_id: int) -> Sample:
        with self.debugger.lock:
            if (sample := self.debugger.store.get(sample_id) or self.debugger.saved_store.get(sample_id)) is None:
                raise ValueError("that value has been dropped from memory")
            return sample

    def changes(self, seen: int) -> shapes.Changes:
        self._tab_activity.note_visit()
        self.debugger.wait_for(lambda: self.debugger.version != seen, _LONG_POLL_SECONDS)
        return shapes.Changes(self.debugger.version)

    def state(self, wanted: str | None) -> shapes.State:
        self._tab_activity.note_visit()
        program = None
        with suppress(ValueError):  # A tab may still name a program of an earlier TensorBoard, or a removed stop.
            program = self.find(wanted)
        program = program or self.find(None)
        with self.debugger.lock:
            return views.state(
                self.debugger, program, self._address, self._archive.version, self._tab_activity.may_quit
            )

    def saved(self, _: str | None) -> shapes.SavedStops:
        self._tab_activity.note_visit()
        return self._archive.listing()

    def about(self, wanted: str | None) -> shapes.About:
        return self._archive.about(self._program(wanted).id)

    def tensors(self, wanted: str | None) -> shapes.Tensors:
        program = self._program(wanted)
        with self.debugger.lock:
            return views.tensors(program)

    def readings(self, wanted: str | None) -> shapes.Readings:
        program = self._program(wanted)
        with self.debugger.lock:
            return views.readings(self.debugger, program)

    def details(self, wanted: str | None, tensor: str, frame: int | None = None) -> shapes.Details:
        program = self._program(wanted)
        if tensor.startswith(COMPUTED) and tensor not in program.catalog.tensors:
            history = Calculator(self.debugger, program, frame).history(tensor.removeprefix(COMPUTED))
            with self.debugger.lock:
                return views.details_of_computed(program, history)
        with self.debugger.lock:
            return views.details(self.debugger, program, tensor)

    def source(self, wanted: str | None, file: str) -> shapes.Source:
        program = self._program(wanted)
        with self.debugger.lock:
            if file not in program.sources.files and program.link and program.capabilities.sends_sources:
                program.link.request_source(file)
                self.debugger.wait_for(lambda: file in program.sources.files, _SOURCE_SECONDS)
            return views.source(program, file)

    def files(self, wanted: str | None, text: str) -> shapes.Files:
        link = self._program(wanted).link
        return shapes.Files(tuple(link.find_files(text)) if link else ())

    def variables(self, wanted: str | None, asked: shapes.VariablesRequest) -> Listing:
        calculator = Calculator(self.debugger, self._program(wanted), asked.frame)
        return calculator.listing(asked.stop, asked.path, asked.start)

    def breakpoints(self, wanted: str | None) -> shapes.Breakpoints:
        program = self.find(wanted)
        with self.debugger.lock:
            return shapes.Breakpoints(tuple(program.breakpoints if program else self.debugger.default_breakpoints))

    def log(self, wanted: str | None) -> shapes.Log:
        program = self._program(wanted)
        with self.debugger.lock:
            return shapes.Log(tuple(program.log), program.logged - len(program.log))

    def watches(self, wanted: str | None, frame: int | None = None) -> shapes.WatchResults:
        program = self._program(wanted)
        calculator = Calculator(self.debugger, program, frame)

        def result(text: str) -> shapes.WatchResult:
            try:
                shown, older = calculator.show(text)
            except ValueError as error:
                return shapes.WatchResult(text, str(error), True)
            return shapes.WatchResult(text, shown, False, older)

        return shapes.WatchResults(tuple(map(result, program.watches)))

    def health(self, wanted: str | None) -> shapes.HealthReply:
        program = self._program(wanted)
        with self.debugger.lock:
            program.health.want()
            self.debugger.send_orders(program, only_views=True)
            return views.health(program)

    def timeline(self, wanted: str | None) -> Timeline:
        program = self._program(wanted)
        with self.debugger.lock:
            return views.timeline(program)

    def command(self, wanted: str | None, command: commands.Command) -> None:
        commands.run(self.debugger, self._program(wanted), command)

    def edit_breakpoints(self, wanted: str | None, edit: shapes.BreakpointEdit) -> None:
        commands.edit_breakpoints(self.debugger, self.find(wanted), edit.add, frozenset(edit.remove).__contains__)

    def edit_watches(self, wanted: str | None, edit: shapes.WatchEdit) -> None:
        commands.set_watches(self.debugger, self._program(wanted), edit.watches)

    def assign(self, wanted: str | None, edit: shapes.Assignment) -> None:
        editing.assign(self.debugger, self._program(wanted), edit)

    def undo(self, wanted: str | None, asked: shapes.StopRequest) -> None:
        editing.undo(self.debugger, self._program(wanted), asked.stop)

    def stop_on_exceptions(self, wanted: str | None, switch: shapes.ExceptionSwitch) -> None:
        commands.stop_on_exceptions(self.debugger, self._program(wanted), switch.on)

    def save(self, wanted: str | None, asked: shapes.StopRequest) -> None:
        saving.start(self.debugger, self._program(wanted), asked.stop, self._archive)

    def quit(self, _: str | None, asked: shapes.QuitRequest) -> None:
        self._tab_activity.quit()

    def example(self, wanted: str | None, asked: shapes.ExampleRequest) -> shapes.ShownExample:
        return examples.show(self.debugger, self._program(wanted), asked.stop, asked.position)

    def query(self, _: str | None, asked: shapes.QueryRequest) -> Answer:
        earlier = None if asked.earlier is None else self.sample(asked.earlier)
        return inspection.ask(self.debugger, self.sample(asked.sample), asked.slicing, asked.query, earlier)

    def slice_history(self, _: str | None, asked: shapes.SliceHistoryRequest) -> shapes.SliceHistory:
        with self.debugger.lock:
            samples = [self.debugger.store.get(each) for each in asked.samples]
        return shapes.SliceHistory(inspection.summaries(self.debugger, samples, asked.slicing))
