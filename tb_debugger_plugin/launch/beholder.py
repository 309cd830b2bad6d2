"""Beholder's interface, through which a program hands the Live view arrays, weights and frames."""

import os
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ..adapters import beholder_weights
from ..adapters.registry import value_of
from ..agent.faults.options import FaultOptions
from ..agent.session import Session
from ..agent.uplink.connection import Connection, Target
from ..agent.uplink.conversation import Conversation
from ..protocol.rendezvous import at_and_above
from ..schema.catalog import Kind, TensorInfo
from ..tensors.pictures import Layout
from .ending import EndingWatcher

_Source = tuple[Kind, Layout, Callable[[], object]]


class Beholder:
    """Shows tensors in the Live view of a plain `tensorboard --logdir LOGDIR` on this machine.

    `logdir` is that folder or any below it. Either may start first. It never waits, and does nothing while no
    TensorBoard runs.
    """

    def __init__(self, logdir: str | os.PathLike[str]) -> None:
        meetings = at_and_above(os.fspath(logdir))

        def find_targets() -> list[Target]:
            for rendezvous in meetings:
                if not rendezvous.is_marked():  # Scripts often clear their log directory.
                    rendezvous.mark()
            addresses = dict.fromkeys(address for each in meetings for address in each.addresses())
            return [Target(f"127.0.0.1:{each.port}", each.token) for each in addresses]

        self._session = Session(FaultOptions(), detach=lambda: None)
        self._connection = Conversation(self._session, find_targets, "beholder", wait=False).connection
        self._connection.start()
        weakref.finalize(self, _close, self._connection, EndingWatcher(lambda _: None), os.getpid())

    def update(self, session: Any = None, arrays: Any = None, frame: Any = None) -> None:
        """Offer this step's tensors. Nothing is read unless it is on screen and a frame is due.

        `session` is a TensorFlow 1 session, a Keras model or a PyTorch module, for its trainable weights.
        `arrays` is an array or tensor, a list of them, or a dict of them by name.
        `frame` is a grey, RGB or RGBA image, or a function that returns one.
        """
        own = self._session
        if self._connection.is_up and not own.error_boundary.error:
            with own.error_boundary:
                self._show(dict(_sources(session, arrays, frame)))
        own.program.steps.step_requested()

    def _show(self, sources: dict[str, _Source]) -> None:
        own, live = self._session, self._session.live
        own.listing.announce(TensorInfo(name, kind, kind, layout=layout) for name, (kind, layout, _) in sources.items())
        own.listing.flush()
        live.begin(own.demand.decider.orders.live, own.moment)
        for name in live.wanted & sources.keys():
            try:
                value = value_of(sources[name][2]())
                live.capture(name, value)
                own.listing.record(name, own.moment, value, only_if_small=True)
            except Exception as error:  # It goes in that section, and the others go on.
                live.capture_failure(name, error)
        live.finish()

    @staticmethod
    def gradient_helper(optimizer: Any, loss: Any, var_list: Any = None) -> tuple[list[Any], Any]:
        """Return a TensorFlow 1 optimizer's gradients, to run and hand to `update`, and the op that applies them."""
        pairs = optimizer.compute_gradients(loss, var_list=var_list)
        return [gradient for gradient, _ in pairs], optimizer.apply_gradients(pairs)


class BeholderHook:
    """A TensorFlow 1 session hook that shows the trainable weights after each run."""

    def __init__(self, logdir: str | os.PathLike[str]) -> None:
        self._beholder = Beholder(logdir)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self._beholder.update(run_context.session)

    def _ignore(self, *_: Any, **__: Any) -> None:
        """Stand in for the rest of a hook's methods. Inheriting them would mean importing TensorFlow."""

    begin = after_create_session = before_run = end = _ignore


def _sources(session: Any, arrays: Any, frame: Any) -> list[tuple[str, _Source]]:
    sources: list[tuple[str, _Source]] = []
    if arrays is not None:
        is_many = isinstance(arrays, list | tuple) and not all(isinstance(each, int | float) for each in arrays)
        items = arrays.items() if isinstance(arrays, Mapping) else enumerate(arrays if is_many else [arrays])
        for key, array in items:
            name = str(key) if isinstance(arrays, Mapping) else f"array{key}"
            sources.append((name, ("array", "unknown", partial(beholder_weights.fetched, session, array))))
    if frame is not None:
        sources.append(("frame", ("frame", "frame", frame if callable(frame) else lambda: frame)))
    for name, layout, weight in beholder_weights.trainable(session):
        sources.append((name, ("weight", layout, partial(beholder_weights.fetched, session, weight))))
    return sources


def _close(connection: Connection, ending: EndingWatcher, owner: int) -> None:
    ending.stop()
    if os.getpid() == owner:
        connection.close(ending.goodbye())
