"""`tb-debugger record`, which runs a script with no server, writes its steps to disk, and ends it."""

import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from ..agent import sources
from ..agent.console import warn
from ..agent.faults.options import FaultOptions
from ..agent.launch_facts import versions
from ..agent.program import Program
from ..agent.run_recorder import RunRecorder
from ..agent.stacks import is_users
from ..saved.digests import Digested
from ..saved.run_format import RUN_FORMAT, RecordedStep, RunContents, RunHeader
from ..saved.runs import RunDraft
from ..tensors import limits
from ..tensors.limits import MIB
from .attachment import Attachment
from .script import Script, ScriptEnded

NOT_RECORDED = 2
BUDGET_BYTES = 4096 * MIB
_MOST_ENTRIES = 400_000

_EAGER = (
    "{} was off while it was recorded, so that each layer could be seen. A fault of the compiler's own does not show."
)
# The agent's notices are worded for the tab. These are the ones that matter to a recording.
_NOTICES = {
    "compile": _EAGER.format("torch.compile"),
    "xla": _EAGER.format("XLA"),
    "script": "The layers inside a TorchScript module were not recorded.",
    "deep": "The most deeply nested layers were not recorded.",
    "turns": "Only the first turns of a long loop of layer calls were recorded.",
    "sharded": "Of a sharded weight, only this rank's shard was recorded.",
    "tensors": "The program has more tensors, or longer names, than can be recorded.",
}


class Record:
    """Runs the script, and is the `Store` of its recorder."""

    def __init__(self, folder: Path, steps: range, script: Script) -> None:
        self._folder, self._steps, self._script = folder, steps, script
        self._attachment = Attachment(FaultOptions(), has_server=False, observe=self._make_recorder)
        self._session = self._attachment.session
        self._directory, self._process = os.getcwd(), os.getpid()
        self._draft: RunDraft | None = None
        self._entries = 0
        self._notices: dict[str, str] = {}
        self._status: int | None = None  # Once it is set, the recording is finished or given up.

    def _make_recorder(self, program: Program) -> RunRecorder:
        self._recorder = RunRecorder(program, self._steps, self)
        return self._recorder

    def run(self) -> int:
        self._attachment.start(watches_ending=False)
        try:
            return self._script.run(self._script_ended) or self._status or 0
        except SystemExit as ending:
            if ending.code in (None, 0) and self._status:
                return self._status
            raise

    @property
    def is_full(self) -> bool:
        return self._entries > _MOST_ENTRIES or (self._draft is not None and self._draft.stored_bytes > BUDGET_BYTES)

    def has(self, fingerprint: str) -> bool:
        return self._draft is not None and fingerprint in self._draft.digests

    def add(self, digests: Mapping[str, Digested], entries: int) -> None:
        self._entries += entries
        # Some notices are withdrawn again before the recording is finished.
        self._notices |= {key: _NOTICES[key] for key in self._session.listing.notices() if key in _NOTICES}
        try:
            for fingerprint, digested in digests.items():
                self._draft = self._draft or RunDraft(self._own_folder)
                if not self.has(fingerprint):
                    self._draft.add(fingerprint, digested)
        except OSError as error:
            self._give_up(f"cannot write the recording in {self._own_folder}: {error.strerror or error}")
            raise ScriptEnded(NOT_RECORDED) from None

    @property
    def _own_folder(self) -> Path:
        return self._folder / f"rank-{rank}" if (rank := self._session.program.rank) else self._folder

    def end(self) -> None:
        """Finish the recording and end the script: again at the next step, if it has swallowed the first time."""
        if self._status is None:
            self._finish("The budget for a recording is used up." if self.is_full else "", " The script is ended here.")
        raise ScriptEnded(self._status)

    def _script_ended(self, error: BaseException | None) -> None:
        if self._status is not None or os.getpid() != self._process:
            return
        has_failed = error is not None and not (isinstance(error, SystemExit) and error.code in (None, 0))
        with self._session.error_boundary:
            self._recorder.finish(has_failed)
        if self._session.error_boundary.error:
            self._give_up(f"nothing was recorded. {self._session.error_boundary.summary}")
        else:
            is_short = has_failed or len(self._recorder.steps) < len(self._steps)
            self._finish(f"The script {'failed' if has_failed else 'ended'} there." if is_short else "")

    def _finish(self, why_short: str, remark: str = "") -> None:
        steps, folder = self._recorder.steps, self._own_folder
        if not (steps and self._draft):
            self._give_up(f"nothing was recorded: {self._why_empty()}")
            return
        notices = (*self._notices.values(), *self._session.program.findings.gaps.values())
        target = ["-m"] * self._script.is_module + [self._script.target]
        command, rank = (*target, *self._script.arguments), self._session.program.rank
        first, last = steps[0].number, steps[-1].number
        header = RunHeader(
            RUN_FORMAT, time.time(), command, first, len(steps), self._directory, versions(), rank, notices
        )
        try:
            size = self._draft.finish(header, RunContents(steps, self._draft.digests, *_sources_of(steps)))
        except OSError as error:
            self._give_up(f"cannot write the recording in {folder}: {error.strerror or error}")
            return
        self._status = 0
        for notice in notices:
            warn(notice)
        span = f"step {first}" if first == last else f"steps {first} to {last}"
        warn(f"recorded {span} in {folder} ({size / MIB:,.1f} MiB). {why_short}".rstrip() + remark)

    def _why_empty(self) -> str:
        program = self._session.program
        if program.findings.gaps:
            return " ".join(program.findings.gaps.values())
        if self._steps.start and program.steps.next_step:
            return f"the script ended after {program.steps.next_step:,} steps, before step {self._steps.start:,}."
        return "the script ran no training step of PyTorch, Keras 3, TensorFlow 2 or JAX in this process."

    def _give_up(self, message: str) -> None:
        if self._status is None:
            warn(message)
        self._status = NOT_RECORDED
        if self._draft:
            self._draft.discard()


def _sources_of(steps: list[RecordedStep]) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """Return the user's files, with the script first, and the libraries' files that entries have lines in."""
    entries = [entry for step in steps for each in (step.start, *step.passes) for entry in each]
    named = {line.file: line.library for each in entries for line in (each.line, each.library_line) if line}
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    own = [os.path.abspath(script)] if script else []
    own += [path for path, is_library in named.items() if not is_library]
    files: tuple[dict[str, list[str]], dict[str, list[str]]] = {}, {}
    room = limits.SOURCE_BYTES
    for path in dict.fromkeys([*own, *named, *filter(is_users, sources.loaded_files())]):
        lines = sources.lines_of(path)
        if 0 < (size := sum(map(len, lines))) <= min(room, limits.SOURCE_FILE_BYTES):
            files[named.get(path, False)][path] = lines
            room -= size
    return files
