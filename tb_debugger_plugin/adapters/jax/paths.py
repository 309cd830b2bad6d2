"""The names of a pytree's leaves, which are their paths, such as `params/Dense_0/kernel`."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax

Path: TypeAlias = tuple[str, ...]

_PART = re.compile(r"\['(.*?)'\]|\[<flat index (\d+)>\]|([^\[\].]+)")


class Signature(NamedTuple):
    """The paths of a function's flattened arguments and results."""

    arguments: Sequence[Path]
    results: Sequence[Path]
    is_users: bool = False  # The user named the arguments, and not a library's wrapper.


def parsed(text: str) -> Path:
    """Read a path as JAX prints it, such as `state.params['Dense_0']`. An NNX variable is one with its value."""
    return tuple("".join(each) for each in _PART.findall(text.removesuffix(".value")))


def leaves_with_paths(tree: Any) -> list[tuple[Path, Any]]:
    return [(parsed(jax.tree_util.keystr(path)), leaf) for path, leaf in jax.tree.leaves_with_path(tree)]


def named(path: Path) -> str:
    return "/".join(path)


def numbered(word: str, count: int) -> list[Path]:
    return [(f"{word}{place}",) for place in range(count)]


def is_numbered(name: str) -> bool:
    """Return whether the argument has only a number, and no name that the user would know it by."""
    return bool(re.fullmatch(r"argument\d+", name))
