"""The names and descriptions of a jaxpr's tensors, which the tab lists before they are computed."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from msgspec import structs

from ....agent.attention import SUFFIX
from ....agent.call_names import CALLS_NAMED, CallNames
from ....schema.catalog import INPUT_SUFFIX, TensorInfo
from ...common.layers import name_of_part
from ..paths import is_numbered
from ..tracing.backend import described
from ..tracing.taps import TapSpec
from ..values import device_of
from .dataflow import Dataflow, Node, Tap, ancestors
from .roles import ArgumentRoles

_UNSHOWN = ("names", "output", "pulled")
_SUFFIXES = {"attention": SUFFIX, "layer_input": INPUT_SUFFIX}


class TapNames:
    """The numbering of a layer's calls within a pass. The backward pass meets them from the last to the first."""

    def __init__(self) -> None:
        self._calls = CallNames()
        self._awaiting: dict[TapSpec | None, list[str]] = defaultdict(list)

    def take(self, spec: TapSpec) -> str:
        info = spec.info
        if spec.role == "gradient":
            names = self._awaiting[spec.source]
            return f"{names.pop()}.grad" if names else ""
        if info.kind in ("watch", "loss"):
            return info.name
        if suffix := _SUFFIXES.get(info.kind):
            return name_of_part(self._calls.name, info.name.removesuffix(suffix), suffix)
        name = self._calls.name(info.name)
        self._awaiting[spec].append(name)
        return name


def shown_taps(flow: Dataflow, roles: ArgumentRoles) -> list[Tap]:
    """Return the taps, less those out of reach, and the gradients of any differentiation that is no pass."""
    of_passes = {tap.spec for each in roles.passes for tap in each}
    found = []
    is_backward = False
    for tap in flow.taps:
        spec = tap.spec
        if spec.role in ("weights", "loss", "gradients"):
            is_shown = spec in of_passes
            is_backward = spec.role == "loss" if is_shown else is_backward
        else:
            is_evaluated = spec.info.kind == "loss" and bool(roles.passes)
            is_shown = is_backward if spec.role == "gradient" else spec.role not in _UNSHOWN and not is_evaluated
        if is_shown and tap.is_reachable:
            found.append(tap)
    return found


class Descriptions:
    """Each tensor's description, and the names that each tap's tensors go by."""

    def __init__(self, flow: Dataflow, roles: ArgumentRoles, taps: list[Tap]) -> None:
        self.infos: dict[str, TensorInfo] = {}
        self.names: dict[TapSpec, list[str]] = defaultdict(list)
        self.layers: dict[Node, list[str]] = defaultdict(list)  # These have returned the node, innermost first.
        self._latest: dict[Node, str] = {}
        self._roles = roles
        self._device = device_of(None)
        self.of_arguments = {each.name for each in roles.data if not is_numbered(each.name)} - roles.aliases
        stacks = {each.spec.info.name: each.spec.info.stack for each in taps if each.spec.role == "tensor"}
        start = roles.passes[0].weights.spec.stack if roles.passes else ()
        for slot in (*roles.state, *(each for each in roles.data if each.name in self.of_arguments)):
            is_data = slot.kind in ("input", "labels")
            info = TensorInfo(slot.name, slot.kind, slot.kind, stack=stacks.get(slot.layer, start))
            node = flow.inputs[slot.place]
            self._add(structs.replace(info, layout="channels_last" if is_data else "kernel_out_last"), node)
            self._latest[node] = slot.name
        for tap, name in self._calls(taps):
            self._add_tap(tap, name)

    def keep_only_listed_data(self, known: Callable[[str], TensorInfo | None]) -> None:
        """Drop the arguments that are not listed as data. Only a function that trains tells a batch from weights."""
        for name in list(self.of_arguments):
            if (info := known(name)) is None or info.kind not in ("input", "labels"):
                self.of_arguments.remove(name)
                self.infos.pop(name, None)

    def _calls(self, taps: list[Tap]) -> Iterator[tuple[Tap, str]]:
        tap_names = TapNames()
        passes = self._roles.passes
        iterations = Counter[int]()
        ends = [each.gradients.spec for each in passes[:-1]]
        for each in passes:  # Each iteration of a loop over micro-batches is a pass of its own, with the plain names.
            iterations[id(each.weights.enclosing[0]) if each.weights.enclosing else 0] = each.weights.repeats
        for tap in taps:
            outer = iterations.get(id(tap.enclosing[0]), 1) if tap.enclosing else 1
            for _ in range(min(max(1, tap.repeats // (outer or 1)), CALLS_NAMED)):
                yield tap, tap_names.take(tap.spec) if tap.spec.info.name else ""
            if tap.spec in ends:
                ends.remove(tap.spec)
                tap_names = TapNames()

    def _add(self, info: TensorInfo, node: Node) -> None:
        self.infos.setdefault(info.name, described(info, node.aval, self._device))

    def _add_tap(self, tap: Tap, name: str) -> None:
        spec = tap.spec
        info = structs.replace(tap.spec.info, name=name)
        if spec.role == "gradients":
            for weight, node in zip(self._roles.weight_names[spec], tap.nodes, strict=True):
                stack = self.infos[weight].stack if weight in self.infos else spec.stack
                gradient = TensorInfo(f"{weight}.grad", "weight_gradient", "gradient", stack=stack)
                self._add(structs.replace(gradient, layout="kernel_out_last"), node)
                self.names[spec].append(gradient.name)
        if not name or name in self.names[spec]:
            return
        self.names[spec].append(name)
        node = tap.nodes[0]
        if spec.role == "derived":
            if info.kind == "attention":
                self.infos.setdefault(name, info)
        elif spec.role == "gradient":
            forward = self.infos.get(name.removesuffix(".grad"))
            self._add(forward.of_gradient() if forward else info, node)
        else:
            self._add(self._with_inputs(structs.replace(info, stack=spec.stack), node), node)
            self._latest[node] = name
            self.layers[node] += [name] if info.kind == "activation" else []

    def _with_inputs(self, info: TensorInfo, node: Node) -> TensorInfo:
        latest = self._latest
        leading = (latest[each] for each in ancestors([node], lambda each: each not in latest) if each in latest)
        inputs = tuple(name for name in dict.fromkeys(leading) if name != info.name)
        is_handed_on = info.is_container and bool(self.layers.get(node))
        return structs.replace(info, inputs=inputs, same_as=latest[node] if is_handed_on else "")
