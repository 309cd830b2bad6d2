"""The two routes that TensorBoard's Graphs tab calls for its health pills."""

import msgspec
from werkzeug import Request, Response

from ..engine.debugger import Debugger
from ..engine.program import Program
from ..engine.store import Sample
from ..schema.watch_keys import watch_of_name
from . import classic_values
from .routing import Handler, as_json, integer, required

_SAMPLING_SECONDS = 60  # Graphs asks only when it reloads.


class PillRoutes:
    """The routes for the latest summaries, and for the counts of non-finite values."""

    def __init__(self, debugger: Debugger) -> None:
        self._debugger = debugger

    def routes(self) -> dict[str, Handler]:
        return {"/health_pills": self._health_pills, "/numerics_alert_report": self._alerts}

    def _health_pills(self, request: Request) -> Response:
        if request.method != "POST":
            return as_json({"error": "health_pills takes a POST"}, 405)
        try:
            nodes = set(msgspec.json.decode(required(request, "node_names"), type=list[str]))
        except msgspec.DecodeError as error:
            raise ValueError(f"node_names must be a JSON list of strings: {error}") from None
        step = integer(request, "step") if request.values.get("step") else None
        pills: dict[str, list[object]] = {}
        with self._debugger.lock:
            if (program := self._debugger.find(request.values.get("program"))) is None:
                return as_json(pills)
            program.health.want(_SAMPLING_SECONDS)
            for name in self._debugger.store.names(program.id):
                node, slot, device = _place(program, name)
                if node in nodes and (sample := self._sample(program, name, step)) and sample.summary:
                    pills.setdefault(node, []).append(
                        {
                            "wall_time": sample.time,
                            "step": sample.step,
                            "device_name": device,
                            "output_slot": slot,
                            "node_name": node,
                            "dtype": sample.dtype,
                            "shape": sample.shape,
                            "value": classic_values.pill(sample.dtype, sample.shape, sample.summary),
                        }
                    )
        return as_json(pills)

    def _sample(self, program: Program, name: str, step: int | None) -> Sample | None:
        store = self._debugger.store
        if step is None:
            return store.latest(program.id, name)
        return next((each for each in reversed(store.history(program.id, name)) if each.step == step), None)

    def _alerts(self, request: Request) -> Response:
        report = []
        with self._debugger.lock:
            if program := self._debugger.find(request.args.get("program")):
                for name, alert in program.alerts.by_tensor.items():
                    node, slot, device = _place(program, name)
                    report.append(
                        {
                            "device_name": device,
                            "tensor_name": f"{node}:{slot}",
                            "first_timestamp": alert.first_time,
                            "nan_event_count": alert.nan,
                            "neg_inf_event_count": alert.neg_inf,
                            "pos_inf_event_count": alert.pos_inf,
                        }
                    )
        return as_json(report)


def _place(program: Program, name: str) -> tuple[str, int, str]:
    """Return the node, slot and device that Graphs knows the tensor by."""
    info = program.catalog.tensors.get(name)
    node, slot, _ = watch_of_name(info.node if info and info.node else name)
    return node, slot, info.device if info else ""
