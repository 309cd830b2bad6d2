"""The search for the tensors and variables that an expression names.

Tensor names are not Python names (`dense/kernel`, `0.weight`), so they are found ahead of parsing, by the longest
known name, and replaced by placeholders. A variable goes by its path, such as `self.cache['k'][0]`.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, Protocol, TypeAlias

from .dtypes import DTYPE_NAMES
from .libraries import PREFIXES

# The name of an operand that is a variable starts with this. So does that of an expression in the viewer.
COMPUTED = "="
CONSTANTS = {"nan": float("nan"), "inf": float("inf"), "pi": 3.141592653589793}
LIBRARIES = frozenset(each.partition(".")[0] for each in PREFIXES)
# What `torch.inf`, `np.newaxis` or `tf.int32` stands for. A dtype is its name.
MEMBERS: dict[str, float | str | None] = {**CONSTANTS, "newaxis": None, **{name: name for name in DTYPE_NAMES}}
MEMBERS |= {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "int": "int32",
    "long": "int64",
    "bool_": "bool",
}
TYPES = frozenset({"bool", "float", "int"})  # Python's, which stand for dtypes too.
# Any other text in quotes is a tensor's name, unless it is compared.
_OPTIONS = DTYPE_NAMES | {"cpu", "cuda", "fro", "nuc", "euclidean", "ASCENDING", "DESCENDING"}

_PYTHON_WORDS = frozenset({"and", "or", "not", "is", "True", "False", "None"})
_KEYWORDS = _PYTHON_WORDS | {"step", *CONSTANTS}
_TOKEN = re.compile(r"""(?P<quote>[`'"])(?P<quoted>.*?)(?P=quote)|(?P<word>\w[\w./:@-]*)|\.\w+|.""")
_NUMBER = re.compile(r"\d+\.?\d*(?:[eE][-+]?\d+)?j?(?![\w])")
_STEP = re.compile(r"""\.?[^\W\d]\w*|\[(?:[-#]?\d{1,18}|'[^'\\]*'|"[^"\\]*")\]""")
_CALLED_OR_SET = re.compile(r" ?(\(|=(?!=))")
_USED_AS_TENSOR = re.compile(r"\.[^\W\d]|\[")

# A function that gives the full name of a listed tensor, or None.
Resolver: TypeAlias = Callable[[str], str | None]


class UnknownName(ValueError):
    """The error for a name that may yet come to mean something, once the program has listed more tensors."""


class Scope(Protocol):
    """The variables of one frame."""

    shadows: bool  # A variable wins over a listed tensor with the same name.

    def reach(self, steps: list[str], needs_numbers: bool) -> int:
        """Return how many of a path's steps lead to a value, which is 0 if there is no such variable.

        Unless it `needs_numbers`, any object will do. Raise ValueError if the path goes astray inside the variable.
        """


class WithPlaceholders(NamedTuple):
    """An expression's text with its names replaced: in `python`, `_3` stands for `names[3]`."""

    python: str
    names: list[str]
    lookalikes: list[str]  # Words that were read as numbers, though tensors have such names.


def steps_of(text: str, start: int = 0) -> list[str]:
    """Split the path that begins at `start` into its steps: `self`, `.cache`, `['k']` and `[0]`."""
    steps: list[str] = []
    while (step := _STEP.match(text, start)) and not _CALLED_OR_SET.match(text, step.end()):
        if (step[0][0] in ".[") != bool(steps):
            break
        steps.append(step[0])
        start = step.end()
    return steps


def is_of_library(steps: list[str]) -> bool:
    """Return whether a path, such as `tf.math` or `torch.inf`, is part of the language."""
    return "".join(steps) in LIBRARIES | PREFIXES.keys() or (
        "".join(steps[:-1]) in PREFIXES and steps[-1][1:] in MEMBERS
    )


def key_of(step: str) -> str:
    """Return what a step names, however it is spelled: `k` for both `.k` and `['k']`."""
    if step.startswith(("['", '["')):
        return step[2:-2]
    return step[1:-1] if step.startswith("[") else step.removeprefix(".")


def replace_names(text: str, resolve: Resolver, scope: Scope | None) -> WithPlaceholders:
    pieces: list[str] = []
    names: list[str] = []
    lookalikes: list[str] = []
    position = 0
    while token := _TOKEN.match(text, position):
        name, end = None, token.end()
        if token["quote"]:
            is_compared = text[:position].rstrip().endswith(("==", "!=")) and token["quote"] != "`"
            name = None if is_compared else resolve(token["quoted"])
            if name is None and not is_compared and (token["quote"] == "`" or token["quoted"] not in _OPTIONS):
                raise UnknownName(f"no tensor is named {token['quoted']!r}")
        elif token[0] == "$":
            steps = steps_of(text, end)
            if not (path := "".join(steps[: scope.reach(steps, False)] if scope and steps else ())):
                raise UnknownName(f"no variable is named {''.join(steps[:1])!r}")
            name, end = COMPUTED + path, end + len(path)
        elif token["word"]:
            name, end = _read_word(text, position, end, resolve, scope)
            if name is None and _NUMBER.fullmatch(word := text[position:end]) and resolve(word):
                lookalikes.append(word)
        pieces.append(text[position:end] if name is None else f" _{len(names)} ")
        names += [] if name is None else [name]
        position = end
    return WithPlaceholders("".join(pieces).strip(), names, lookalikes)


def _read_word(text: str, start: int, end: int, resolve: Resolver, scope: Scope | None) -> tuple[str | None, int]:
    """Return the tensor or the variable whose name starts the word, if any, and where the token ends."""
    cuts = [start + match.end() for match in re.finditer(r"\w+", text[start:end])]
    first = text[start : cuts[0]]
    known = _listed(text, start, cuts, resolve)
    if known is None and (number := _NUMBER.match(text, start)):
        return None, number.end()
    is_syntax = first in LIBRARIES | TYPES | _KEYWORDS | {"newaxis"} or _CALLED_OR_SET.match(text, cuts[0])
    has_meaning = known is not None or first in _KEYWORDS
    if known and text.startswith(".grad", known[1]) and f"{text[start : known[1]]}.grad is " in text:
        known = f"{known[0]}.grad", known[1] + len(".grad")  # That of a frozen weight is not listed.
    if scope and first not in _PYTHON_WORDS and (scope.shadows or not has_meaning) and (steps := steps_of(text, start)):
        needs_numbers = bool(known or is_syntax) and not text.startswith(" is ", start + len("".join(steps)))
        with suppress(*[ValueError] * bool(known or is_syntax)):
            path = "" if is_of_library(steps) and steps[1:] else "".join(steps[: scope.reach(steps, needs_numbers)])
            if path and start + len(path) >= (known[1] if known else 0):
                return COMPUTED + path, start + len(path)
    if known:
        return known
    if not is_syntax:
        raise UnknownName(f"no tensor {'or variable ' * bool(scope)}is named {text[start:end]!r}")
    if first.startswith("_"):
        raise ValueError(f"unknown function {first!r}")
    return None, cuts[0]


def _listed(text: str, start: int, cuts: list[int], resolve: Resolver) -> tuple[str, int] | None:
    """Return the longest listed name, and its end. One like a number needs a method, attribute or slice after it."""
    number = _NUMBER.match(text, start)
    for cut in reversed(cuts):
        word = text[start:cut]
        is_number = number and (cut < number.end() or (cut == number.end() and not _USED_AS_TENSOR.match(text, cut)))
        if not (word in _KEYWORDS or is_number or _CALLED_OR_SET.match(text, cut)) and (name := resolve(word)):
            return name, cut
    return None
