"""What the stock client's graphs and tracebacks say about its tensors."""

from collections.abc import Mapping
from typing import Any

from tensorboard.compat.proto import graph_pb2, tfprof_log_pb2

from ...engine.program import DeviceGraph
from ...schema.catalog import Kind, Line, TensorInfo, is_library
from ...schema.watch_keys import SUMMARY_OP, name_of_watch, parse_watch_key, watch_of_name
from ...tensors.dtypes import TENSORFLOW_TYPES
from ...tensors.pictures import Layout

_ACTIVATIONS = frozenset(
    {"Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Tanh", "Sigmoid", "Softmax", "Softplus", "MaxPool", "AvgPool"}
    | {"_FusedMatMul", "_FusedConv2D", "_MklNativeFusedMatMul", "_MklNativeFusedConv2D", "_MklNativeMaxPool"}
)
_COPIES = ("Copy", "CopyHost")


def read_stacks(op_log: bytes) -> dict[str, tuple[Line, ...]]:
    log = tfprof_log_pb2.OpLogProto.FromString(op_log)
    strings = dict(log.id_to_string)
    lines: dict[tuple[int, int, int], Line] = {}  # Ops share most of their frames.

    def line(trace: Any) -> Line:
        key = trace.file_id, trace.lineno, trace.function_id
        if key not in lines:
            path = strings.get(trace.file_id, "")
            lines[key] = Line(path, trace.lineno, strings.get(trace.function_id, ""), is_library(path))
        return lines[key]

    return {entry.name: tuple(map(line, entry.code_def.traces)) for entry in log.log_entries}


def read_graph(
    device: str, graph: Any, stacks: Mapping[str, tuple[Line, ...]]
) -> tuple[DeviceGraph, list[TensorInfo], set[tuple[str, int, str]]]:
    """Return the graph without debug ops, its tensors in execution order, and the debug ops that no gate holds back."""
    copied = {node.name: node.input[0] for node in graph.node if node.op in _COPIES and node.input}
    debug_nodes = [node for node in graph.node if node.name.startswith("__dbg_") and "tensor_name" in node.attr]
    inserted = {*copied, *(node.name for node in debug_nodes)}
    clean = graph_pb2.GraphDef(versions=graph.versions, library=graph.library)
    clean.node.extend(node for node in graph.node if node.name not in inserted)
    for node in clean.node:
        kept = [each for each in node.input if each.lstrip("^") not in inserted or each in copied]
        node.input[:] = [copied.get(each, each) for each in kept]
    nodes = {node.name: node for node in clean.node}
    watches: dict[str, list[tuple[str, int, str]]] = {}
    ungated, gated, dtypes = set(), [], {}
    for debug in debug_nodes:
        gate = parse_watch_key(f"{debug.attr['tensor_name'].s.decode(errors='replace')}:{debug.op}")
        if gate[0] not in nodes:
            continue
        watches.setdefault(gate[0], []).append(gate)
        dtypes[gate] = TENSORFLOW_TYPES.get(debug.attr["T"].type % 100, "")
        if debug.attr["gated_grpc"].b:
            gated.append((gate[0], nodes[gate[0]].op, *gate[1:]))
        else:
            ungated.add(gate)
    kinds = _kinds(nodes)
    infos = [
        TensorInfo(
            name=tensor_name(gate),
            kind=kinds.get(name_of_watch(*gate[:2]), "op"),
            op=nodes[name].op,
            dtype=dtypes[gate],
            inputs=tuple(each.removesuffix(":0") for each in nodes[name].input if not each.startswith("^")),
            stack=stacks.get(name, ()),
            device=device,
            layout=_layout(nodes[name], kinds.get(name)),
        )
        for name in _execution_order(nodes)
        for gate in sorted(watches.get(name, ()))
    ]
    return DeviceGraph(clean.SerializeToString(), gated), infos, ungated


def tensor_name(gate: tuple[str, int, str]) -> str:
    """Return the name of a gate's tensor. A numeric summary is filed under the tensor that it summarizes."""
    return name_of_watch(*gate[:2]) if gate[2] == SUMMARY_OP else name_of_watch(*gate)


def _source(reference: str) -> str:
    return watch_of_name(reference.lstrip("^"))[0]


def _kinds(nodes: Mapping[str, Any]) -> dict[str, Kind]:
    """Return which tensors Live offers as inputs, activations, weights and gradients."""
    kinds: dict[str, Kind] = {}
    read: set[str] = set()
    for name, node in nodes.items():
        if node.op in _ACTIVATIONS:
            kinds[name] = "activation"
        elif node.op in ("_Arg", "_Recv", "Placeholder") and not name.endswith(tuple(f"/_{n}" for n in range(10))):
            kinds[name] = "input"
        elif node.op in ("Variable", "VariableV2"):
            kinds[name] = "weight"
        elif node.op == "ReadVariableOp" and node.input and node.input[0] not in read:
            read.add(node.input[0])  # A resource variable's value shows only where it is read.
            kinds[name] = "weight"
    for node in nodes.values():
        if node.op.startswith(("Apply", "ResourceApply")):
            first, *rest = [each.removesuffix(":0") for each in node.input if not each.startswith("^")] or [""]
            for each in rest:
                slot = nodes.get(_source(each))
                if "gradient" in each:
                    kinds[each] = "weight_gradient"
                elif kinds.get(each) == "weight" and slot and each != first:
                    kinds[each] = "optimizer"
    return kinds


def _layout(node: Any, kind: Kind | None) -> Layout:
    if kind == "weight":
        return "kernel_out_last"
    if "data_format" in node.attr:
        return "channels_first" if node.attr["data_format"].s.startswith(b"NC") else "channels_last"
    return "unknown"


def _execution_order(nodes: Mapping[str, Any]) -> list[str]:
    """Return the nodes, each after its inputs. A loop's back edge is passed over."""
    order: list[str] = []
    seen: set[str] = set()
    pending = [(name, False) for name in reversed(list(nodes))]
    while pending:
        name, expanded = pending.pop()
        if expanded:
            order.append(name)
        elif name in nodes and name not in seen:
            seen.add(name)
            pending.append((name, True))
            pending.extend((_source(each), False) for each in reversed(nodes[name].input))
    return order
