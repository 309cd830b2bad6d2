"""The removal of secrets from all that the debugger writes or prints: stops, recordings, reports and messages.

A secret that has been recognised once, as in an argument or an environment variable, is removed wherever it turns up.
"""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from ..tensors.dtypes import Array, is_text
from .secret_rules import is_secret, looks_random, spans_in, words_of

REDACTED = "[redacted]"
SEARCHED = 4_000  # So much of a variable's string is searched for secrets to remember.

# These fields hold free text, at any depth. The others hold names, paths and keywords that readers rely on, and that
# a password such as "loss" must not change.
_TEXT_FIELDS = frozenset(
    "command arguments sources library_sources source traceback cause caveat remedy text literal note notices "  # noqa: SIM905
    "examples_note watches sections gaps".split()
)
_SHORTEST = 4  # A shorter value is removed only where it has its name.
_MOST_VALUES = 2_000
_SHORTEST_CUT_TEXT = 200  # No text is cut any shorter, so only a longer one can end in the middle of a secret.


class Redactor:
    """A set of the secrets seen so far, which it removes from text."""

    def __init__(self) -> None:
        self._values: frozenset[str] = frozenset()
        self._pattern = re.compile(r"\A(?!)")
        self._seen: set[tuple[str, ...]] = set()

    def command(self, words: Sequence[str]) -> list[str]:
        """Return a command line without its secrets, and remember them."""
        found = dict.fromkeys(_in_command(words))
        self._remember(value for _, value in found)
        hidden = list(words)
        for place, value in found:
            before, matched, after = hidden[place].rpartition(value)
            hidden[place] = before + REDACTED + after if matched else hidden[place]
        return list(map(self.text, hidden))

    def learn(self, commands: Iterable[Sequence[str]], environment: Mapping[str, str]) -> None:
        """Remember the secrets in these. It is quick where it has seen them before."""
        for words in set(map(tuple, commands)) - self._seen:
            self.command(words)
            self._seen.add(words)
        for name, value in environment.items() - self._seen:
            self._remember(_in_setting(name, value))
            self._seen.add((name, value))

    def is_secret_variable(self, names: Sequence[str], value: str) -> bool:
        """Return whether a string is secret under its own name or an owner's. It remembers those that are no words."""
        is_whole = any(is_secret(name, value) for name in names)
        # A parser keeps "hf_token" under "--hf-token", and that name must stay in the source.
        is_name = is_whole and not looks_random(value) and words_of(value) in set(map(words_of, names)) - {""}
        found = [*_in_setting("", value), *[value] * (is_whole and not is_name)]
        if len(self._values) < _MOST_VALUES:
            self._remember(each for each in found if len(each) >= (16 if each.isalpha() else 6))
        return is_whole

    def _remember(self, secrets: Iterable[str]) -> None:
        kept = (each for each in secrets if not _is_existing_path(each))
        if new := {form for each in kept for form in _spellings(each) if len(form) >= _SHORTEST} - self._values:
            self._values |= new
            self._pattern = re.compile("|".join(map(_pattern_of, sorted(self._values, key=len, reverse=True))))

    def text(self, text: str) -> str:
        spans = [*spans_in(text), *(each.span() for each in self._pattern.finditer(text)), *self._cut_off(text)]
        pieces, done = [], 0
        for start, end in sorted(spans):
            if start >= done:
                pieces += [text[done:start], REDACTED]
            done = max(done, end)
        return "".join([*pieces, text[done:]])

    def _cut_off(self, text: str) -> Iterator[tuple[int, int]]:
        kept = text.rstrip("'\"…")
        for value in self._values if len(text) >= _SHORTEST_CUT_TEXT else ():
            start = kept.find(value[:_SHORTEST], max(0, len(kept) - len(value)))
            while start >= 0 and not value.startswith(kept[start:]):
                start = kept.find(value[:_SHORTEST], start + 1)
            if start >= 0:
                yield start, len(kept)

    def data(self, data: Any, field: str = "", is_text: bool = False) -> Any:
        """Return plain data, such as a report, without the secrets in its text and its paths."""
        is_text = is_text or field in _TEXT_FIELDS
        if isinstance(data, dict):
            return {self._in_path(key): self.data(each, key, is_text) for key, each in data.items()}
        if field in ("command", "arguments"):
            return self.command(data)
        if isinstance(data, list | tuple):
            return [self.data(each, "", is_text) for each in data]
        return self.text(data) if is_text and isinstance(data, str) else self._in_path(data)

    def _in_path(self, item: Any) -> Any:
        """Redact a path, which may be named after a run's arguments. A secret that is not random may be chance."""
        if not (isinstance(item, str) and os.path.isabs(item)):
            return item
        return self._pattern.sub(lambda found: REDACTED if looks_random(found[0]) else found[0], item)

    def array(self, array: Array) -> Array:
        """Return a tensor of strings without its secrets, and any other as it is."""
        if not is_text(array):
            return array
        texts = (self.text(each.decode(errors="surrogateescape")) for each in array.flat)
        return np.array([each.encode(errors="surrogateescape") for each in texts], dtype=object).reshape(array.shape)


_OF_PROCESS = Redactor()


def redactor() -> Redactor:
    """Return this process's redactor, which has seen its command line and its environment as they are now."""
    _OF_PROCESS.learn([sys.orig_argv, list(map(str, sys.argv))], os.environ.copy())
    return _OF_PROCESS


def _in_command(words: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Return each secret with the place of its word. A flag whose name is a plural takes several words."""
    flag = ""
    for place, word in enumerate(words):
        name, is_assigned, value = word.partition("=")
        found = [] if word.startswith("--") else list(_in_setting(flag, word))
        if is_assigned and re.fullmatch(r"[\w.+~/-]+", name) and not _is_existing_path(word):
            found += _in_setting(name, value)
        yield from ((place, each) for each in found)
        if word.startswith("-") or re.fullmatch(r"[A-Z_]+(\.[A-Z_]+)+", word):
            flag = "" if is_assigned else word
        elif not flag.endswith("s"):
            flag = ""


def _in_setting(name: str, value: str) -> Iterator[str]:
    """Return the secrets in a named value: the value itself, and any that it holds, as a URL may."""
    is_path = _is_existing_path(value)
    if is_secret(name, value):
        yield value
        if not is_path:
            yield from (each for each in re.split(r"[\s,:\"'\[\]]+", value) if is_secret("key", each))
    for part in value.split(os.sep) if is_path else [value]:
        yield from (part[start:end] for start, end in spans_in(part, is_data=True))


def _is_existing_path(value: str) -> bool:
    """Return whether the value is an existing path, which is no secret itself, though its file may hold one."""
    return os.path.isabs(value) and os.path.exists(value)


def _spellings(secret: str) -> set[str]:
    """Return a secret as it stands, and as Python, JSON and a URL spell it."""
    secret = secret.strip()
    return {secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], quote(secret, "", errors="replace"), unquote(secret)}


def _pattern_of(value: str) -> str:
    """Return the pattern that finds a secret. A word or a number is not found inside a longer one."""
    if len(value) < 12 and (value.isalpha() or value.isdigit()):
        return rf"(?<![A-Za-z0-9]){value}(?![A-Za-z0-9])"
    return re.escape(value)
