"""Telling the server about a program, and keeping enough to tell a new server all of it again."""

import sys
import threading
import zlib
from collections import Counter
from collections.abc import Iterable

from ...schema import messages
from ...schema.catalog import NOT_ALL_LISTED, Catalog, Line, TensorInfo
from ...schema.health import Finding
from ...schema.moment import Moment
from ...schema.value_report import Report
from ...tensors import limits
from ...tensors.libraries import OperandInfo
from ...tensors.packing import pack
from ...tensors.summary import Summary
from .. import sources
from ..stacks import line_at
from ..values import Value
from .connection import Connection

# A value up to this size travels. A larger one stays in the program until the viewer asks for a part.
TRAVELS_BYTES = 4 * limits.MIB
_RECORDED_BYTES = 32 * limits.MIB
_DROPPED = "TensorBoard did not keep up, so some recorded values or log lines were dropped."


class Publisher:
    """The agent's `contract.Listing`, which sends tensors' descriptions, values, sources and notices."""

    def __init__(self) -> None:
        self.connection: Connection | None = None
        self.catalog = Catalog()
        self._lock = threading.RLock()
        self._unsent: dict[str, TensorInfo] = {}
        self._standing: dict[object, messages.ToServer] = {}
        self._fingerprints: dict[str, tuple[Moment, int]] = {}
        self._passed_hits: Counter[str] = Counter()
        if main := getattr(sys.modules.get("__main__"), "__file__", None):
            self.send_sources([line_at(main, 0, "")])

    @property
    def is_connected(self) -> bool:
        return self.connection is not None and self.connection.is_up

    def connect(self, connection: Connection) -> None:
        self.connection = connection

    def abandon(self) -> None:
        """Let go of the connection and the lock in a forked child, where a thread that is gone may hold that."""
        self.connection, self._lock = None, threading.RLock()

    def send(self, message: messages.ToServer) -> None:
        if self.connection:
            self.connection.send(message)

    def stand(self, key: object, message: messages.ToServer, even_if_same: bool = False) -> None:
        """Send a message that holds until one with the same key replaces it."""
        with self._lock:
            if even_if_same or self._standing.get(key) != message:
                self._standing[key] = message
                self.send(message)

    def send_again(self) -> None:
        with self._lock:
            self._fingerprints.clear()
            for message in self._standing.values():
                self.send(message)
            self._unsent = dict(self.catalog.tensors)
            self.flush()

    def standing(self) -> list[messages.ToServer]:
        with self._lock:
            return list(self._standing.values())

    def notices(self) -> dict[str, str]:
        return {each.key: each.text for each in self.standing() if type(each) is messages.Notice and each.text}

    def known(self, name: str) -> TensorInfo | None:
        return self.catalog.tensors.get(name)

    def declare(self, info: TensorInfo) -> None:
        with self._lock:
            if self.catalog.add(info):
                # The server takes its order from these, so one moves to the end only if it has in the catalog.
                if next(reversed(self.catalog.tensors)) == info.name:
                    self._unsent.pop(info.name, None)
                self._unsent[info.name] = info
                self.send_sources(info.stack)
            elif self.catalog.overflowed:
                self.notice("tensors", NOT_ALL_LISTED)

    def announce(self, infos: Iterable[TensorInfo]) -> None:
        for info in infos:
            if info.name not in self.catalog.tensors:
                self.declare(info)

    def flush(self) -> None:
        if self._unsent:
            with self._lock:
                infos, self._unsent = list(self._unsent.values()), {}
                self.send(messages.Tensors(infos))

    def send_sources(self, stack: Iterable[Line]) -> None:
        for path in {line.file for line in stack if not line.library and ("file", line.file) not in self._standing}:
            self.send_source(path)

    def send_source(self, path: str) -> None:
        if lines := sources.lines_of(path):
            self.stand(("file", path), messages.SourceFile(path, lines))

    def notice(self, key: str, text: str) -> None:
        """Show a notice in the tab, or with an empty text withdraw it."""
        if text or ("notice", key) in self._standing:
            self.stand(("notice", key), messages.Notice(key, text))

    def find(self, finding: Finding) -> None:
        self.send_sources([finding.line] if finding.line else [])
        self.stand(("finding", finding.key), messages.Found(finding))

    def withdraw(self, finding: Finding) -> None:
        with self._lock:
            self._standing.pop(("finding", finding.key), None)
            self.send(messages.Found(finding, holds=False))

    def count_passed_hit(self, tensor: str) -> None:
        with self._lock:
            self._passed_hits[tensor] += 1

    def take_passed_hits(self) -> dict[str, int]:
        with self._lock:
            hits, self._passed_hits = self._passed_hits, Counter()
        return dict(hits)

    def log(self, moment: Moment, text: str) -> None:
        self._offer(messages.Logged(moment, text), len(text))

    def record(self, name: str, moment: Moment, value: Value, only_if_small: bool = False) -> None:
        """Add to the history without a pause, so a value that is too large to send leaves only its summary."""
        if only_if_small and value.nbytes > TRAVELS_BYTES:
            return
        if len(value.shape) > limits.RANK:
            self._offer(_shape_only(name, moment, value), 0)
            return
        packed = pack(value.numpy()) if value.nbytes <= _RECORDED_BYTES else None
        report = Report(name, moment, value.dtype, value.shape, value.summary(), packed, info=_info(value))
        self._offer(messages.Reported(report), value.nbytes if packed else 0)

    def record_summary(self, name: str, moment: Moment, value: Value, summary: Summary) -> None:
        self._offer(messages.Reported(Report(name, moment, value.dtype, value.shape, summary)), 0)

    def _offer(self, message: messages.ToServer, size: int) -> None:
        self.flush()
        if self.connection and self.connection.is_up and not self.connection.offer(message, size):
            self.notice("dropped", _DROPPED)

    def send_value(self, name: str, moment: Moment, value: Value, unless_same: bool = False) -> None:
        """Send a stop's value. With `unless_same`, not if an earlier stop sent the same for the same moment."""
        if len(value.shape) > limits.RANK:
            self.send(_shape_only(name, moment, value))
            return
        packed = pack(value.numpy())
        if unless_same:
            fingerprint = moment, zlib.crc32(packed.data)
            if self._fingerprints.get(name) == fingerprint:
                return
            self._fingerprints[name] = fingerprint
        report = Report(name, moment, value.dtype, value.shape, value.summary(), packed, info=_info(value))
        self.send(messages.Reported(report))

    def send_handle(self, name: str, moment: Moment, value: Value, handle: int, is_repeat: bool) -> None:
        self._fingerprints.pop(name, None)
        report = Report(name, moment, value.dtype, value.shape, None, None, handle, is_repeat, _info(value))
        self.send(_shape_only(name, moment, value) if len(value.shape) > limits.RANK else messages.Reported(report))


def _info(value: Value) -> OperandInfo:
    return OperandInfo(value.library)


def _shape_only(name: str, moment: Moment, value: Value) -> messages.Reported:
    """Report a tensor with more axes than NumPy 1 can hold. The server tells the user."""
    return messages.Reported(Report(name, moment, value.dtype, value.shape))
