"""The two routes that TensorBoard's Graphs tab calls for its health pills."""

from functools import partial

import msgspec
from werkzeug import Request, Response

from ..engine.debugger import Debugger
from ..engine.program import Program
from ..engine.store import Sample
from ..schema.watch_keys import watch_of_name
from . import classic_values
from .routing import Handler, as_json, integer, required

_SAMPLING_SECONDS = 60  # Graphs asks only when it reloads.


def routes(debugger: Debugger) -> dict[str, Handler]:
    return {"/health_pills": partial(_health_pills, debugger), "/numerics_alert_report": partial(_alerts, debugger)}


def _health_pills(debugger: Debugger, request: Request) -> Response:
    if request.method != "POST":
        return as_json({"error": "health_pills takes a POST"}, 405)
    try:
        nodes = set(msgspec.json.decode(required(request, "node_names"), type=list[str]))
    except msgspec.DecodeError as error:
        raise ValueError(f"node_names must be a JSON list of strings: {error}") from None
    step = integer(request, "step") if request.values.get("step") else None
    pills: dict[str, list[object]] = {}
    with debugger.lock:
        if (program := debugger.find(request.values.get("program"))) is None:
            return as_json(pills)
        program.health.want(_SAMPLING_SECONDS)
        for name in debugger.store.names(program.id):
            node, slot, device = _place(program, name)
            if node in nodes and (sample := _sample(debugger, program, name, step)) and sample.summary:
                pill = {
                    "wall_time": sample.time,
                    "step": sample.step,
                    "device_name": device,
                    "output_slot": slot,
                    "node_name": node,
                    "dtype": sample.dtype,
                    "shape": sample.shape,
                    "value": classic_values.pill(sample.dtype, sample.shape, sample.summary),
                }
                pills.setdefault(node, []).append(pill)
    return as_json(pills)


def _sample(debugger: Debugger, program: Program, name: str, step: int | None) -> Sample | None:
    if step is None:
        return debugger.store.latest(program.id, name)
    return next((each for each in reversed(debugger.store.history(program.id, name)) if each.step == step), None)


def _alerts(debugger: Debugger, request: Request) -> Response:
    with debugger.lock:
        program = debugger.find(request.args.get("program"))
        report = [_alert(program, name) for name in program.alerts] if program else []
    return as_json(report)


def _alert(program: Program, name: str) -> dict[str, object]:
    node, slot, device = _place(program, name)
    alert = program.alerts[name]
    return {
        "device_name": device,
        "tensor_name": f"{node}:{slot}",
        "first_timestamp": alert.first_time,
        "nan_event_count": alert.nan,
        "neg_inf_event_count": alert.neg_inf,
        "pos_inf_event_count": alert.pos_inf,
    }


def _place(program: Program, name: str) -> tuple[str, int, str]:
    """Return the node, slot and device that Graphs knows the tensor by."""
    info = program.catalog.tensors.get(name)
    node, slot, _ = watch_of_name(info.node if info and info.node else name)
    return node, slot, info.device if info else ""
