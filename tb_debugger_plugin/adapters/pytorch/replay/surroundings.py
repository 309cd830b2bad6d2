"""A call's result depends on more than its arguments. This notes the rest as the call begins, and brings it back."""

import ctypes
import random
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from ....tensors.dtypes import Array
from ....tensors.limits import MIB
from ...common.identity import IdentityMap
from .. import private

_TWISTER_BYTES = 624 * 4 + 4  # The state of NumPy's global generator: its key, then its position in the key.
_LARGEST_ATTRIBUTE = 4 * MIB
_PYTHON, _NUMPY = "generator.python", "generator.numpy"
_FRAMEWORKS = ("torch.", "keras.")


class Generators:
    """This is the state of PyTorch's random generators and, `with_host`, of Python's and NumPy's too."""

    __slots__ = ("_numpy", "_python", "_torch")

    def __init__(self, with_host: bool) -> None:
        self._torch = [(each, each.get_state()) for each in private.default_generators()]
        self._python = random.getstate() if with_host else None
        self._numpy = None
        if with_host and type(twister := np.random.mtrand.get_bit_generator()) is np.random.MT19937:
            # `get_state` takes 40 microseconds, which is 3% of a small model's step.
            self._numpy = ctypes.string_at(twister.ctypes.state_address, _TWISTER_BYTES)

    def have_moved(self) -> bool:
        """Says whether PyTorch has drawn since."""
        with private.unobserved():
            return not all(torch.equal(generator.get_state(), state) for generator, state in self._torch)

    def as_arrays(self) -> dict[str, Array]:
        """`restore_generators` takes these."""
        with private.unobserved():
            arrays = {f"generator.torch.{each.device}": np.from_dlpack(state) for each, state in self._torch}
        if self._python:
            arrays[_PYTHON] = np.array(self._python[1], np.uint32)
        if self._numpy:
            arrays[_NUMPY] = np.frombuffer(self._numpy, np.uint32)
        return arrays

    def restore(self) -> None:
        for generator, state in self._torch:
            generator.set_state(state)
        if self._python:
            random.setstate(self._python)
        if self._numpy:
            _restore_numpy(np.frombuffer(self._numpy, np.uint32))


def restore_generators(arrays: Mapping[str, Array], moved: Mapping[str, str] | None = None) -> None:
    """`moved` leads from a device to the one whose place it takes. One that this process lacks is left out."""
    for generator in private.default_generators():
        device = (moved or {}).get(str(generator.device), generator.device)
        if (state := arrays.get(f"generator.torch.{device}")) is not None:
            generator.set_state(torch.from_numpy(state.copy()))
    if _PYTHON in arrays:
        random.setstate((random.Random.VERSION, tuple(arrays[_PYTHON].tolist()), None))
    if _NUMPY in arrays:
        _restore_numpy(arrays[_NUMPY])


def _restore_numpy(words: Array) -> None:
    np.random.set_state(("MT19937", words[:-1], int(words[-1]), 0, 0.0))


class _Plan:
    """This says what to note before a call of one module. It is made anew at calls 1, 2, 4 and so on."""

    def __init__(self, root: Any, calls: int) -> None:
        self.calls = calls
        # A framework's own layers keep their state in buffers. A large tensor is left out, so that it can be freed.
        self.stateful = [
            (weakref.ref(module), [name for name, item in vars(module).items() if _is_large(item)])
            for module in root.modules()
            if not type(module).__module__.startswith(_FRAMEWORKS) or private.has_hooks(module)
        ]
        self.draws = bool(self.stateful) or any(map(_may_draw, root.modules()))


class Notes:
    """It notes the surroundings of each call. A forward pass may keep a count or a hidden state in an attribute."""

    def __init__(self) -> None:
        self._plans: IdentityMap[_Plan] = IdentityMap()

    def take(self, module: Any, runs_python: bool, draws: bool) -> "Surroundings":
        autocast = autocast_dtypes() if private.is_any_autocast_on() else None
        if module is None:
            return Surroundings(
                torch.is_grad_enabled(), autocast, Generators(runs_python) if draws or runs_python else None
            )
        plan = self._plans.get(module)
        calls = plan.calls + 1 if plan else 1
        if plan is None or not calls & (calls - 1):
            plan = self._plans[module] = _Plan(module, calls)
        plan.calls, copies = calls, []
        for part, omitted in plan.stateful:
            if (stateful := part()) is not None:
                copies.append((stateful.__dict__, copy := stateful.__dict__.copy()))
                for name in omitted:
                    copy.pop(name, None)
        # A framework's own layers draw from no generator but PyTorch's.
        generators = Generators(with_host=bool(copies)) if plan.draws or draws else None
        return Surroundings(torch.is_grad_enabled(), autocast, generators, copies, module, private.is_training(module))


def _may_draw(layer: Any) -> bool:
    is_known = type(layer).__module__.startswith("torch.nn.modules.") and not getattr(layer, "dropout", 0)
    return not is_known or any(word in type(layer).__name__ for word in ("Dropout", "RReLU", "Fractional"))


def _is_large(item: object) -> bool:
    return isinstance(item, torch.Tensor) and item.numel() * item.element_size() > _LARGEST_ATTRIBUTE


class Surroundings(NamedTuple):
    """These are the modes, generators and attributes that a call began with."""

    records_gradients: bool
    autocast: dict[str, Any] | None  # This has the dtype for each type of device on which it was on.
    generators: Generators | None = None
    attributes: list[tuple[dict[str, Any], dict[str, Any]]] | None = None
    module: Any = None  # This is the module that was called.
    was_training: bool = False

    @contextmanager
    def restored(self) -> Iterator[None]:
        """The caller puts the generators and the attributes back as they are now."""
        if self.generators:
            self.generators.restore()
        if self.module is not None and private.is_training(self.module) != self.was_training:
            for module in self.module.modules():
                vars(module)["training"] = self.was_training
        for attributes, earlier in self.attributes or ():
            attributes.update(earlier)
        autocast = self.autocast or {}
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.records_gradients))
            for device in autocast.keys() | autocast_dtypes().keys():
                # The cache would hand the replay's casts to the real step, or the real step's to the replay.
                stack.enter_context(torch.autocast(device, autocast.get(device), device in autocast, False))
            yield


def autocast_dtypes() -> dict[str, Any]:
    devices = ("cpu", "cuda", "mps", "xpu")
    return {each: torch.get_autocast_dtype(each) for each in devices if torch.is_autocast_enabled(each)}
