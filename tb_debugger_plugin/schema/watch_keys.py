"""The mapping of tensor names to and from the node, slot and debug op of TensorFlow and the classic routes."""

import re

DEBUG_OP = "DebugIdentity"
SUMMARY_OP = "DebugNumericSummary"

_NAME = re.compile(r"(.*?)(?::(-?\d{1,18})(?::(Debug\w*))?)?", re.DOTALL)
_WATCH_KEY = re.compile(r"(.+):(-?\d{1,18}):([^:]+)", re.DOTALL)


def name_of_watch(node: str, slot: int, debug_op: str = DEBUG_OP) -> str:
    if debug_op != DEBUG_OP:
        return f"{node}:{slot}:{debug_op}"
    return f"{node}:{slot}" if slot else node


def watch_of_name(name: str) -> tuple[str, int, str]:
    parts = _NAME.fullmatch(name)
    assert parts is not None
    return parts[1], int(parts[2] or 0), parts[3] or DEBUG_OP


def parse_watch_key(key: str) -> tuple[str, int, str]:
    if (parts := _WATCH_KEY.fullmatch(key)) is None:
        raise ValueError(f"a watch key is node:slot:DebugIdentity, not {key!r:.200}")
    return parts[1], int(parts[2]), parts[3]
