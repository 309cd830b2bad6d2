"""This describes a jaxpr's tensors to the tab before they are computed."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from msgspec import structs

from ....agent.attention import SUFFIX
from ....agent.call_names import CALLS_NAMED, CallNames
from ....schema.catalog import INPUT_SUFFIX, TensorInfo
from ...common.layers import name_of_part
from ..paths import is_numbered
from ..tracing.backend import described
from ..tracing.taps import Point
from .dataflow import Dataflow, Node, Site, ancestors
from .layout import Layout

_SUFFIXES = {"attention": SUFFIX, "layer_input": INPUT_SUFFIX}


class Namer:
    """It numbers a layer's calls within a pass. The backward pass meets those calls from the last to the first."""

    def __init__(self) -> None:
        self._calls = CallNames()
        self._awaiting: dict[Point | None, list[str]] = defaultdict(list)

    def name(self, point: Point) -> str:
        info = point.info
        if point.role == "gradient":
            names = self._awaiting[point.source]
            return f"{names.pop()}.grad" if names else ""
        if info.kind in ("watch", "loss"):
            return info.name
        if suffix := _SUFFIXES.get(info.kind):
            return name_of_part(self._calls.name, info.name.removesuffix(suffix), suffix)
        name = self._calls.name(info.name)
        self._awaiting[point].append(name)
        return name


def shown_sites(flow: Dataflow, layout: Layout) -> list[Site]:
    """Leaves out what cannot be reached, and the gradients of any differentiation that is no pass."""
    of_passes = {site.point for each in layout.passes for site in each}
    found, is_backward = [], False
    for site in flow.sites:
        point = site.point
        if point.role in ("weights", "loss", "gradients"):
            is_shown = point in of_passes
            is_backward = point.role == "loss" if is_shown else is_backward
        else:
            is_evaluated = point.info.kind == "loss" and bool(layout.passes)
            is_shown = is_backward if point.role == "gradient" else point.role != "names" and not is_evaluated
        if is_shown and site.is_reachable:
            found.append(site)
    return found


class Listing:
    """It has each tensor's description, and the names that each point's tensors go by."""

    def __init__(self, flow: Dataflow, layout: Layout, sites: list[Site], device: str) -> None:
        self.infos: dict[str, TensorInfo] = {}
        self.names: dict[Point, list[str]] = defaultdict(list)
        self.layers: dict[Node, list[str]] = defaultdict(list)  # These have returned the node, innermost first.
        self._latest: dict[Node, str] = {}
        self._layout, self._device = layout, device
        self.of_arguments = {each.name for each in layout.data if not is_numbered(each.name)} - layout.aliases
        stacks = {each.point.info.name: each.point.info.stack for each in sites if each.point.role == "tensor"}
        start = layout.passes[0].weights.point.stack if layout.passes else ()
        for slot in (*layout.state, *(each for each in layout.data if each.name in self.of_arguments)):
            is_data = slot.kind in ("input", "labels")
            info = TensorInfo(slot.name, slot.kind, slot.kind, stack=stacks.get(slot.layer, start))
            node = flow.inputs[slot.place]
            self._add(structs.replace(info, layout="channels_last" if is_data else "kernel_out_last"), node)
            self._latest[node] = slot.name
        for site, name in self._calls(sites):
            self._add_site(site, name)

    def keep_only_listed_data(self, known: Callable[[str], TensorInfo | None]) -> None:
        """Only a function that trains shows which arguments are the batch, and which are a model's many weights."""
        for name in [
            each for each in self.of_arguments if (info := known(each)) is None or info.kind not in ("input", "labels")
        ]:
            self.of_arguments.remove(name)
            self.infos.pop(name, None)

    def _calls(self, sites: list[Site]) -> Iterator[tuple[Site, str]]:
        namer, passes, turns = Namer(), self._layout.passes, Counter[int]()
        ends = [each.gradients.point for each in passes[:-1]]
        for each in passes:  # Every turn of a loop over micro-batches is a pass of its own, and has the plain names.
            turns[id(each.weights.enclosing[0]) if each.weights.enclosing else 0] = each.weights.repeats
        for site in sites:
            outer = turns.get(id(site.enclosing[0]), 1) if site.enclosing else 1
            for _ in range(min(max(1, site.repeats // (outer or 1)), CALLS_NAMED)):
                yield site, namer.name(site.point) if site.point.info.name else ""
            if site.point in ends:
                ends.remove(site.point)
                namer = Namer()

    def _add(self, info: TensorInfo, node: Node) -> None:
        self.infos.setdefault(info.name, described(info, node.aval, self._device))

    def _add_site(self, site: Site, name: str) -> None:
        point, info = site.point, structs.replace(site.point.info, name=name)
        if point.role == "gradients":
            for weight, node in zip(self._layout.weight_names[point], site.nodes, strict=True):
                stack = self.infos[weight].stack if weight in self.infos else point.stack
                gradient = TensorInfo(f"{weight}.grad", "weight_gradient", "gradient", stack=stack)
                self._add(structs.replace(gradient, layout="kernel_out_last"), node)
                self.names[point].append(gradient.name)
        if not name or name in self.names[point]:
            return
        self.names[point].append(name)
        node = site.nodes[0]
        if point.role == "derived":
            if info.kind == "attention":
                self.infos.setdefault(name, info)
        elif point.role == "gradient":
            forward = self.infos.get(name.removesuffix(".grad"))
            self._add(forward.of_gradient() if forward else info, node)
        else:
            self._add(self._with_inputs(structs.replace(info, stack=point.stack), node), node)
            self._latest[node] = name
            self.layers[node] += [name] if info.kind == "activation" else []

    def _with_inputs(self, info: TensorInfo, node: Node) -> TensorInfo:
        latest = self._latest
        leading = (latest[each] for each in ancestors([node], lambda each: each not in latest) if each in latest)
        inputs = tuple(name for name in dict.fromkeys(leading) if name != info.name)
        is_handed_on = info.is_container and bool(self.layers.get(node))
        return structs.replace(info, inputs=inputs, same_as=latest[node] if is_handed_on else "")
