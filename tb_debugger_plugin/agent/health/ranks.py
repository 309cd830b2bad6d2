"""Replicated weights that have drifted apart between the ranks of a job. No rank waits for another."""

import math
from collections.abc import Callable, Mapping
from typing import TypeAlias

import msgspec

from ...schema.catalog import AFTER_UPDATE, Catalog, user_line
from ...schema.control import Breakpoint
from ...schema.health import Finding, HealthSample
from .findings import Findings

_MOST_WEIGHTS = 512
_KEPT_STEPS = 8
_TOLERANCE = 1e-6

_Norms: TypeAlias = dict[str, tuple[float, float | None]]  # Each weight has its own norm, and its gradient's.
_ByStep: TypeAlias = dict[int, _Norms]
# It publishes this rank's bytes, and gives the latest that some other ranks have published.
Exchange: TypeAlias = Callable[[bytes], Mapping[int, bytes]]


class RankComparison:
    """Compares the ranks' norms. They may hold different weights under one name, if a model is split by hand.

    So weights count as replicated only if all of them were once equal on both ranks, or if their gradients are.
    """

    def __init__(self, findings: Findings, catalog: Catalog) -> None:
        self._findings, self._catalog = findings, catalog
        self._own: _ByStep = {}
        self._replicas: set[int] = set()  # These ranks have had the same weights as this one.
        self._finding: Finding | None = None

    def add(self, sample: HealthSample) -> None:
        weights = sample.weights[:: math.ceil(len(sample.weights) / _MOST_WEIGHTS) or 1]
        if weights:
            self._own[sample.step] = {each.name: (each.norm, each.gradient_norm) for each in weights}
        for step in sorted(self._own)[1:-_KEPT_STEPS]:  # The first stays, for a rank that lags.
            del self._own[step]

    def compare(self, rank: int, exchange: Exchange) -> None:
        found, is_compared = None, False
        for other, published in exchange(msgspec.msgpack.encode(self._own)).items() if self._own else ():
            theirs = msgspec.msgpack.decode(published, type=_ByStep)
            apart = {step: self._apart(other, step, theirs[step]) for step in sorted(self._own.keys() & theirs.keys())}
            is_compared |= bool(apart)
            if apart and (names := apart[max(apart)]) and not found:
                since = next(step for step, each in apart.items() if each)
                found = self._describe(names, sorted((rank, other)), max(apart), theirs[max(apart)], since)
        if is_compared:
            self._findings.looked("ranks_differ")
        if found:
            self._findings.add(found)
        elif self._finding and is_compared:
            self._findings.withdraw(self._finding.key)
        self._finding = found if is_compared else self._finding

    def _apart(self, other: int, step: int, theirs: _Norms) -> list[str]:
        own = self._own[step]
        if own.keys() != theirs.keys():
            return []
        finite = (name for name in own if math.isfinite(own[name][0] + theirs[name][0]))
        names = [name for name in finite if not math.isclose(own[name][0], theirs[name][0], rel_tol=_TOLERANCE)]
        if not names:
            self._replicas.add(other)
        return [name for name in names if other in self._replicas or (own[name][1] and own[name][1] == theirs[name][1])]

    def _describe(self, names: list[str], ranks: list[int], step: int, theirs: _Norms, since: int) -> Finding:
        name, info = names[0], self._catalog.tensors.get(names[0])
        more = f" and {len(names) - 1:,} more differ" if len(names) > 1 else " differs"
        why = (
            "Their gradients are the same, so the ranks began with other weights, or update them in other ways."
            if self._own[step][name][1] == theirs[name][1]
            else "Their gradients differ too, so they are not averaged: is the model called without its DDP wrapper?"
        )
        text = f"{name}{more} between ranks {ranks[0]} and {ranks[1]}, at step {step}. {why}"
        since = self._finding.step if self._finding else since
        line = user_line(info.stack) if info else None
        return Finding("ranks_differ", name, text, since, line, Breakpoint(AFTER_UPDATE))
