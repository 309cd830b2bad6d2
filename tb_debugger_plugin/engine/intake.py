"""The one entrance to the engine for every message from a program, whichever link it came through."""

import time
from typing import TypeAlias

from msgspec import Struct

from ..schema import messages
from ..schema.catalog import Line
from ..schema.control import Plan
from ..schema.value_report import Report
from ..tensors import limits
from ..tensors.packing import unpack
from .debugger import Debugger
from .link import Link
from .pauses import RunKey
from .program import Alert, DeviceGraph, Program
from .store import Sample

_NOTICES = 100
_ALERTS = 1_000  # The earliest tensors to go wrong are counted, since the later ones follow from them.


class RunBegan(Struct, frozen=True):
    """The news that a program that runs graphs has called `Session.run`."""

    key: RunKey


class RunEnded(Struct, frozen=True):
    """The news that no call of `Session.run` is under way."""


class GraphSent(Struct, frozen=True):
    """The graph that the current run has on one device."""

    device: str
    graph: DeviceGraph


class OpStacks(Struct, frozen=True):
    """The stacks that made a graph's ops."""

    stacks: dict[str, tuple[Line, ...]]


Message: TypeAlias = messages.Event | RunBegan | RunEnded | GraphSent | OpStacks
# The tab is woken at once for these. It hears of the frequent ones a few times a second.
_URGENT = messages.Stopped, messages.Left, messages.Goodbye, messages.SourceFile, GraphSent


def greet(debugger: Debugger, link: Link, hello: messages.Hello) -> Program:
    """Return the program that has connected, or has come back. Its `orders` are the link's to deliver."""
    with debugger.changing():
        program = next((each for each in debugger.programs.values() if each.identity == hello.identity), None)
        if program is None:
            program = debugger.connect(hello.launch, link)
            program.identity = hello.identity
            program.breakpoints |= dict.fromkeys(hello.breakpoints)
            program.watches = list(dict.fromkeys([*program.watches, *hello.watches]))
            # A run that is started with another sensitivity than the one before is meant to have that.
            inherited = program.chosen_sensitivity if hello.own_sensitivity == program.own_sensitivity else None
            program.chosen_sensitivity = hello.chosen_sensitivity or inherited
            program.own_sensitivity = hello.own_sensitivity
        else:
            debugger.disconnect(program, "running")
        program.link, program.until_nan, program.until_spike = link, hello.until_nan, hello.until_spike
        program.on_exception = hello.on_exception or program.chose_on_exception
        program.plan = Plan("step" if hello.wait else "continue")
        if link.capabilities.has_layers:
            program.run_key = ("", "", program.name)
            program.run_counts[program.run_key] += 0
        program.orders = program.current_orders()
        return program


def receive(debugger: Debugger, program: Program, message: Message) -> None:
    """Apply a program's message to the engine's state. Raise ValueError if it is malformed."""
    is_urgent = isinstance(message, _URGENT)
    with debugger.changing() if is_urgent else debugger.lock:
        program.last_seen = time.time()
        _apply(debugger, program, message)
        if not (is_urgent or isinstance(message, messages.Framed)):
            debugger.touch()


def _apply(debugger: Debugger, program: Program, message: Message) -> None:
    match message:
        case messages.Reported(report):
            _store(debugger, program, report)
        case messages.Progress(moment, program_step, passed_hits):
            if program.stop is None:
                program.move_to(moment, program_step)
            program.hits.update(passed_hits)
            program.samples_version += bool(passed_hits)
        case messages.Stopped(stop, waits=False):
            debugger.pass_fault(program, stop)
        case messages.Stopped(stop, handles):
            program.keep_handles(handles)
            debugger.pause(program, stop)
        case messages.Left(stop, is_terminating):
            debugger.left(program, stop, is_terminating)
        case messages.Goodbye(status, detail, headline):
            debugger.disconnect(program, status, detail, headline)
        case messages.Tensors(infos):
            for info in infos:
                program.declare(info)
        case messages.SourceFile(path, lines):
            program.sources.add_file(path, lines)
            if program.move_breakpoints(path):
                debugger.send_orders(program)
        case messages.Logged(moment, text):
            program.write_log(moment, text)
        case messages.Notice(key, text):
            program.notices.pop(key, None)
            if text and len(program.notices) < _NOTICES:
                program.notices[key] = text
        case messages.Framed(frame):
            for section in frame.sections:
                if section.picture and (section.picture.dtype, unpack(section.picture).ndim) != ("float32", 3):
                    raise ValueError("malformed frame: a picture is not 3-D float32")
            program.live.add(frame)
        case messages.Sampled(sample):
            program.health.add(sample)
        case messages.Found(finding, holds):
            program.health.find(finding, holds)
        case messages.Examining():
            program.health.began(message)
        case messages.Checked(checklist):
            program.health.checked(checklist)
        case messages.Charted(timeline):
            program.timeline, program.timeline_version = timeline, program.timeline_version + 1
        case messages.Joined(job, rank):
            debugger.join(program, job, rank)
        case RunBegan(key):
            program.count_run(key)
            program.status = "detached" if program.plan.mode == "detach" else "running"
        case RunEnded() if program.status == "running":
            program.status = "between_runs"
        case GraphSent(device, graph):
            program.graphs.setdefault(program.run_key, {})[device] = graph
        case OpStacks(stacks):
            for op, stack in stacks.items():
                program.sources.set_stack(op, stack)


def _store(debugger: Debugger, program: Program, report: Report) -> None:
    store = debugger.store_of(program)
    latest = store.latest(program.id, report.name)
    if report.is_repeat and latest and latest.value is not None:
        return
    if len(report.shape) > limits.RANK:
        program.notices["rank"] = f"The values of tensors with more than {limits.RANK} axes are not shown."
    if report.info.library and (not program.framework or program.catalog.kind_of(report.name) == "weight"):
        program.framework = report.info.library
    sample = store.add(Sample.of(program.id, report))
    program.samples_version += 1
    if sample.handle is not None:
        program.held.append(sample)
    summary, alerts = sample.summary, program.alerts
    if summary and (summary.nan or summary.inf) and (sample.name in alerts or len(alerts) < _ALERTS):
        alert = alerts.setdefault(sample.name, Alert(sample.time))
        alert.nan += bool(summary.nan)
        alert.neg_inf += bool(summary.neg_inf)
        alert.pos_inf += bool(summary.pos_inf)
