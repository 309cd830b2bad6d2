"""The engine's state as the replies that the tab shows. The caller holds the engine's lock."""

import math
import os
import time

from msgspec import structs

from ..schema.axes import layouts
from ..schema.catalog import is_library, user_line
from ..schema.health import HealthSample, WeightHealth
from ..schema.timeline import Mark, Timeline
from ..tensors.names import COMPUTED
from ..tensors.summary import Summary
from . import bodies, commands, editing, inspection
from .debugger import Debugger
from .live_service import video_state
from .program import Program
from .store import Sample

_HISTORY = 1_000
_RECENT = 200


def state(
    debugger: Debugger, program: Program | None, address: str | None, saved_version: int, can_quit: bool
) -> bodies.State:
    return bodies.State(
        version=debugger.version,
        server=debugger.started,
        address=address,
        snippets=_snippets(address),
        memory_used=debugger.store.used,
        memory_budget=debugger.store.budget,
        dropped_values=debugger.store.dropped_values,
        programs=tuple(_row(debugger, each) for each in debugger.programs.values()),
        program=_program(debugger, program) if program else None,
        breakpoints_version=program.breakpoints_version if program else debugger.default_breakpoints_version,
        saved_version=saved_version,
        can_quit=can_quit,
    )


def _snippets(address: str | None) -> tuple[bodies.Snippet, ...]:
    """Return the ways to start, as the tab's empty state shows them. A test runs each one."""
    if address is None:
        command = "tensorboard --logdir logs --debugger_port 6064"
        return (bodies.Snippet("Restart TensorBoard with the debugger's port open", "shell", command),)
    attach = f'import tb_debugger_plugin as tbdbg\n\ntbdbg.attach("{address}")'
    wrap = "from tensorflow.python import debug as tf_debug\n\n"
    wrap += f'session = tf_debug.TensorBoardDebugWrapperSession(session, "{address}")'
    return (
        bodies.Snippet("Launch an unchanged script", "shell", f"tb-debugger run --address {address} train.py"),
        bodies.Snippet("Or attach from Keras, TensorFlow 2, PyTorch or JAX", "python", attach),
        bodies.Snippet("Or wrap a TensorFlow 1 session", "python", wrap),
    )


def _paused_ranks(debugger: Debugger, program: Program) -> tuple[int, ...]:
    return tuple(sorted(each.rank for each in debugger.group_of(program) if each.stop and each.rank is not None))


def _origin_ranks(debugger: Debugger, program: Program) -> tuple[int, ...]:
    """Return the ranks where a fault began. One that has raised may be a step ahead of the others, or behind."""
    own = program.last_stop
    if not (program.job and own and own.origin and own.origin.received):
        return ()
    stops = [each.last_stop for each in debugger.programs.values() if each.job == program.job and each.last_stop]
    origins = [each.origin for each in stops if each.origin and (each.step == own.step or each.origin.ended_in)]
    return tuple(sorted({each.rank for each in origins if each.rank is not None and not each.received}))


def _row(debugger: Debugger, program: Program) -> bodies.ProgramRow:
    stop = program.last_stop if program.status == "failed" and not program.has_waited else program.stop
    origin = stop.origin if stop and stop.step == program.step else None
    return bodies.ProgramRow(
        id=program.id,
        name=program.name,
        client=program.client,
        status=program.status,
        step=program.step,
        started=program.launch.started,
        arguments=program.launch.arguments,
        job=program.job,
        rank=program.rank,
        waits_for_ranks=_paused_ranks(debugger, program) if program.status == "running" else (),
        has_origin=bool(origin and not origin.received),
    )


def _program(debugger: Debugger, program: Program) -> bodies.ProgramState:
    notices = dict(program.notices)
    if not _paused_ranks(debugger, program):
        notices.pop("collective_timeout", None)
    found = program.health
    saving = notices.pop("saving", "Saving the stop…" if program.is_saving else "")
    return bodies.ProgramState(
        id=program.id,
        name=program.name,
        client=program.client,
        status=program.status,
        detail=program.detail,
        headline=program.headline,
        step=program.step,
        seconds_since_seen=time.time() - program.last_seen,
        batch=program.moment.batch,
        part=program.moment.part,
        program_step=program.program_step,
        project=program.launch.project,
        capabilities=program.capabilities,
        stop=program.stop,
        last_stop=program.last_stop,
        origin_ranks=_origin_ranks(debugger, program),
        has_waited=program.has_waited,
        let_through=program.let_through,
        saving=saving,
        save_error=program.save_error,
        plan=program.plan,
        last_edit=program.edits[-1].text if program.stop and program.edits else "",
        last_edit_id=program.edits[-1].id if program.stop and program.edits else None,
        until_nan=program.until_nan,
        until_spike=program.until_spike,
        spike_sensitivity=program.chosen_sensitivity or program.own_sensitivity,
        on_exception=program.on_exception,
        watches=tuple(program.watches),
        run_keys=tuple(bodies.RunKeyRow(*key, n, key == program.run_key) for key, n in program.run_counts.items()),
        notices=tuple(notices.values()),
        files=tuple(sorted(program.sources.files, key=is_library)),
        recording=video_state(program),
        finding_count=len(found.findings),
        has_checklist=found.checklist is not None,
        experiments=bodies.Experiments(commands.why_no_experiments(program), found.awaits_checklist, found.experiment),
        catalog_version=program.catalog.version,
        readings_version=program.samples_version,
        source_version=program.sources.version + program.catalog.version,
        log_version=program.logged,
        timeline_version=program.timeline_version,
    )


def tensors(program: Program) -> bodies.Tensors:
    infos = program.catalog.tensors.values()
    of_maps = layouts(infos)
    rows = []
    for t in infos:
        device, layout = program.device_of(t), of_maps.get(t.name, t.layout)
        rows.append(bodies.TensorRow(t.name, t.kind, t.op, t.dtype, t.shape, t.inputs, device, layout, t.same_as))
    return bodies.Tensors(tuple(rows))


def _sample(program: Program, sample: Sample) -> bodies.SampleRow:
    gone = sample.value is None and (sample.handle is None or program.stop is None)
    why = inspection.why_unavailable(sample) if gone else None
    when, is_older = sample.moment.label(program.moment), sample.moment != program.moment
    if sample.frame:
        when += f", {os.path.basename(sample.frame.file)}:{sample.frame.line}"
        is_older |= not program.stop or sample.stop != program.stop.id
    return bodies.SampleRow(sample.id, sample.step, when, is_older, sample.dtype, sample.shape, sample.summary, why)


def readings(debugger: Debugger, program: Program) -> bodies.Readings:
    store = debugger.store_of(program)
    by_name = {}
    for name in {name for name in (*store.names(program.id), *program.hits) if not name.startswith(COMPUTED)}:
        latest = store.latest(program.id, name)
        by_name[name] = bodies.Reading(program.hits[name], _sample(program, latest) if latest else None)
    return bodies.Readings(by_name)


def details(debugger: Debugger, program: Program, name: str) -> bodies.Details:
    if (info := program.catalog.tensors.get(name)) is None:
        raise ValueError(f"no tensor is named {name!r:.200}")
    history = debugger.store_of(program).history(program.id, name)
    return bodies.Details(info.stack, sample_rows(program, history), editing.why_not_editable(program, name))


def sample_rows(program: Program, history: list[Sample]) -> tuple[bodies.SampleRow, ...]:
    older, recent = history[:-_RECENT], history[-_RECENT:]
    run = math.ceil(len(older) / (_HISTORY - _RECENT)) or 1
    shown = [_most_telling(older[start : start + run]) for start in range(0, len(older), run)] + recent
    return tuple(_sample(program, each) for each in shown)


def _most_telling(samples: list[Sample]) -> Sample:
    """Return the first sample with a NaN or an Inf, or else the one that reaches furthest, so that no spike is lost."""

    def reach(sample: Sample) -> float:
        summary = sample.summary or Summary(0)
        return math.inf if summary.nan or summary.inf else max(-(summary.min or 0), summary.max or 0)

    return max(samples, key=reach)


def source(program: Program, path: str) -> bodies.Source:
    if path not in program.sources.files:
        raise ValueError(f"the program sent no file called {path!r:.300}")
    by_line: dict[int, list[str]] = {}
    for number, ops in program.sources.ops_by_line(path).items():
        for op, position in ops:
            stack = program.sources.stacks[op]
            if stack[position] == user_line(stack) and (names := _outputs_of(program, op)):
                by_line.setdefault(number, []).extend(names)
    executable = program.sources.executable_lines(path) if program.capabilities.breaks_on_lines else ()
    return bodies.Source(tuple(program.sources.files[path]), by_line, tuple(sorted(executable)))


def _outputs_of(program: Program, op: str) -> list[str]:
    known = program.catalog.tensors
    names = [op] if op in known and known[op].kind != "origin" else []
    while names and (name := f"{op}:{len(names)}") in known:
        names.append(name)
    return names


def timeline(program: Program) -> Timeline:
    """Return the timeline with all marks. The program has marked each spike, where the finding has only the first."""
    findings = program.health.findings.values()
    marks = [*program.timeline.marks, *program.plain_stops]
    marks += [Mark(each.step, "finding", each.text) for each in findings if each.rule != "spike"]
    return structs.replace(program.timeline, marks=tuple(sorted(marks, key=lambda each: each.step)))


def health(program: Program) -> bodies.HealthReply:
    samples = list(program.health.samples)
    layers = dict.fromkeys(layer.name for sample in reversed(samples) for layer in sample.layers)
    layers |= dict.fromkeys(weight.layer for sample in reversed(samples) for weight in sample.weights)
    rows = {name: bodies.HealthRow(name, [], [], [], [], []) for name in layers}
    for sample in samples:
        _add_column(rows, sample)
    unsupported = "Health needs a program attached with tbdbg.attach() or tb-debugger run."
    return bodies.HealthReply(
        steps=tuple(sample.step for sample in samples),
        rows=tuple(rows.values()),
        findings=tuple(program.health.findings.values()),
        checklist=program.health.checklist,
        unsupported=None if program.capabilities.samples_health else unsupported,
    )


def _add_column(rows: dict[str, bodies.HealthRow], sample: HealthSample) -> None:
    outputs = {layer.name: layer for layer in sample.layers}
    weights: dict[str, list[WeightHealth]] = {}
    for weight in sample.weights:
        weights.setdefault(weight.layer, []).append(weight)
    for name, row in rows.items():
        output, own = outputs.get(name), weights.get(name, [])
        gradient = _joint([weight.gradient_norm for weight in own])
        update, norm = _joint([weight.update_norm for weight in own]), _joint([weight.norm for weight in own])
        row.activation_scale.append(output.scale if output else None)
        row.zeros.append(output.zeros if output else None)
        row.gradient_norm.append(gradient)
        row.update_ratio.append(update / norm if update is not None and norm else None)
        row.nonfinite.append(not math.isfinite((output.scale if output else 0) + (gradient or 0)))


def _joint(norms: list[float | None]) -> float | None:
    known = [norm for norm in norms if norm is not None]
    return math.hypot(*known) if known else None
