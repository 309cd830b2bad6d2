"""The tracer of a replay that an experiment watches. It reports each op, and hands on what the watcher replaces."""

import itertools
import re
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any, Literal

import torch

from ....agent.contract import Op, Operand, OpWatcher
from ....agent.stacks import resolved
from ....tensors.dtypes import Array
from ...common.identity import IdentityMap
from .. import private
from ..origins.op_kinds import OpKind, classify
from ..origins.tracer import Tracer
from ..values import TorchValue, tensor_from, tensors_in

# The names by which the user calls what the dispatcher has under several.
_NAMES = {
    r"_?(unsafe_)?view|_reshape_alias": "reshape",
    r"_scaled_dot_product_\w+": "scaled_dot_product_attention",
    r"_safe_softmax": "softmax",
    r"bernoulli_|native_dropout": "dropout",
    r"\w+_rnn(_layer)?": "rnn",
    r"\w*batch_norm\w*": "batch_norm",
}
_REDUCTIONS = re.compile(r"(nan)?(sum|mean|median)|(var|std)(_mean)?|a?(max|min)|aminmax|linalg_vector_norm")
_SHAPED_LIKE = re.compile(r"new_\w+|\w+_like")
_TRAINING = 5  # A batch norm's flag has this place, behind its two running statistics.


class _LazyValue(TorchValue):
    """A value that costs nothing until its numbers are read."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    @cached_property
    def raw(self) -> Any:
        return TorchValue(self._tensor).raw

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._tensor.shape)

    @property
    def dtype(self) -> str:
        return str(self._tensor.dtype).removeprefix("torch.")


class OpReporter(Tracer):
    """A tracer that looks for no NaN. An error of the watcher's is kept, since a replay would take it for a model's."""

    def report_to(self, watcher: OpWatcher, batch: Collection[Any]) -> None:
        self.error: Exception | None = None
        self._watcher, self._batch = watcher, {id(each): each for each in batch}
        self._keys: IdentityMap[int] = IdentityMap()
        self._numbers = itertools.count()
        private.keep_from_compiler(OpReporter.__torch_dispatch__, with_callees=True)

    def key_of(self, tensor: Any) -> Hashable:
        return self._keys.get(tensor)

    def run_untraced(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, kwargs = _classified(func), kwargs or {}
        if kind.refuses_numbers and not all(map(private.is_tensor, args[: kind.refuses_numbers])):
            args = private.with_numbers_as_tensors(kind.op, args)
        if kind.is_batch_norm and args[_TRAINING : _TRAINING + 1] == (True,) and not private.is_faking():
            args = (*args[:3], *self._statistics(args), False, *args[_TRAINING + 1 :])
        assert self._guard
        self.spill.trim()
        self._guard.before(kind, args, kwargs)
        if self.error or private.is_faking():
            return kind.run(*args, **kwargs)
        name, reads_first, reduces, places = _facts(func)
        named = {key: args[place] if place < len(args) else kwargs.get(key) for key, place in places.items()}
        given = [*args[not reads_first :], *(each for key, each in kwargs.items() if key not in kind.written)]
        axes = _axes(args[0], named.get("dim")) if reduces else ()
        # Keras draws a seeded mask from a tensor of probabilities.
        drops = _drops(name, named) or (name == "bernoulli" and any(it.co_name == "dropout" for it, _ in self.stack()))
        result = self._report(name, kind.run, args, kwargs, given, kind, axes, drops)
        self._guard.after(kind, args, result)
        return result

    def _statistics(self, args: Any) -> tuple[Any, Any]:
        """Return the mean and the variance that a batch norm would take, as an op of their own."""
        axes = (0, *range(2, args[0].ndim))
        dtype = next(each for each in (*args[1:_TRAINING], args[0]) if each is not None).dtype

        def measure(tensor: Any) -> tuple[Any, ...]:
            return tuple(each.to(dtype) for each in reversed(torch.var_mean(tensor, axes, correction=0)))

        mean, variance = self._report("batch_norm", measure, args[:1], {}, args[:1], None, axes)
        return mean, variance

    def _report(
        self,
        name: str,
        run: Callable[..., Any],
        args: Any,
        kwargs: Any,
        given: Sequence[Any],
        kind: OpKind | None = None,
        reduces: tuple[int, ...] = (),
        is_dropout: bool = False,
    ) -> Any:
        tensors, nesting = list(filter(_has_shape, tensors_in(given))), self._nesting
        inputs = [self._operand(each) for each in tensors]
        op = Op(name, inputs, lambda: resolved(self.stack()), nesting.layer, nesting.in_model, reduces, is_dropout)
        for place, array in self._ask(partial(self._watcher.before, op)).items():
            args = _replaced(args, tensors[place], _like(tensors[place], array))
        result = run(*args, **kwargs)
        written = [kwargs.get(each) if isinstance(each, str) else args[each] for each in kind.written] if kind else []
        made = list(filter(_has_shape, tensors_in(written if result is None else result)))
        made = made[: kind.results] if kind else made
        outputs = [self._made(each) for each in made]
        for place, array in self._ask(partial(self._watcher.after, op, outputs)).items():
            made[place].copy_(_like(made[place], array))
        for tensor, output in zip(made, outputs, strict=True) if written else ():
            self._note_write(tensor, output)
        return result

    def _ask(self, question: Callable[[], Mapping[int, Array]]) -> Mapping[int, Array]:
        try:
            return question()
        except Exception as error:
            self.error = self.error or error
            return {}

    def _made(self, tensor: Any) -> Operand:
        key = self._keys[tensor] = next(self._numbers)
        return Operand(key, _LazyValue(tensor))

    def _note_write(self, tensor: Any, output: Operand) -> None:
        """Have the tensor that it is a view of depend on it, as after `out[:, step] = state`."""
        if (base := private.viewed(tensor)) is not None and self._keys.get(base) is not None:
            op = Op("setitem", [self._operand(base), output], lambda: resolved(self.stack()), self._nesting.layer)
            op = op._replace(in_model=self._nesting.in_model)
            self._ask(partial(self._watcher.before, op))
            self._ask(partial(self._watcher.after, op, [self._made(base)]))

    def _operand(self, tensor: Any) -> Operand:
        if (key := self._keys.get(tensor)) is None:
            key = self._made(tensor).key  # type: ignore[assignment]
        source: Literal["", "weight", "batch"] = ""
        if id(tensor) in self._batch or not (tensor.layout is torch.strided or tensor.requires_grad):
            source = "batch"
        elif isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf):
            source = "weight"
        return Operand(key, _LazyValue(tensor), source)


_classified = cache(classify)


@cache
def _facts(func: Any) -> tuple[str, bool, bool, dict[str, int]]:
    """Return its name, whether it reads its first argument, whether it reduces, and the places of some arguments."""
    kind, schema = _classified(func), private.schema_of(func)
    places = {each.name: place for place, each in enumerate(schema.arguments)} if schema else {}
    name = next((it for each, it in _NAMES.items() if re.fullmatch(each, kind.name)), kind.name.strip("_"))
    reads_first = not (_SHAPED_LIKE.fullmatch(kind.name) or (0 in kind.written and not kind.reads_target))
    reduces = bool(_REDUCTIONS.fullmatch(kind.name)) and "other" not in places
    return name, reads_first, reduces, {key: places[key] for key in ("dim", "p", "dropout_p") if key in places}


def _drops(name: str, named: Mapping[str, Any]) -> bool:
    """Return whether it is a dropout. A draw from a tensor of probabilities is a model's own sampling."""
    return not private.is_tensor(named.get("p")) if name == "dropout" else bool(named.get("dropout_p"))


def _axes(tensor: Any, dim: int | Sequence[int] | None) -> tuple[int, ...]:
    axes = [dim] if isinstance(dim, int) else dim or range(tensor.ndim)
    return tuple(each % tensor.ndim for each in axes) if tensor.ndim else ()


def _has_shape(tensor: Any) -> bool:
    return not (tensor.is_nested or tensor.is_meta or private.has_own_dispatch(type(tensor)))


def _like(tensor: Any, array: Array) -> Any:
    """Return the array as a tensor with the same strides, since a view that follows may rely on those."""
    new = tensor_from(array).to(tensor.device)
    return new if tensor.is_contiguous() or 0 in tensor.stride() else _strided_as(tensor).copy_(new)


def _strided_as(tensor: Any) -> Any:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _replaced(item: Any, old: Any, new: Any) -> Any:
    if type(item) in (list, tuple):
        return type(item)(_replaced(each, old, new) for each in item)
    return new if item is old else item
