"""Keras on JAX, where a step is handed its variables' values as arguments. JAX's adapter is told which is which."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import keras

from ...agent.contract import Agent, CannotRun
from ...agent.values import State
from ...schema.catalog import Kind
from ..common.identity import IdentityMap, with_subclasses
from ..common.patches import Patches
from ..jax import private as jax_private
from ..jax.adapter import JaxAdapter
from ..jax.analysis.function import TracedFunction
from . import private
from .adapter import KerasAdapter
from .evaluation import evaluate


class KerasOnJax(KerasAdapter):
    """The Keras adapter on JAX. During `fit` Keras's own variables are empty, so JAX's adapter shows the state."""

    def __init__(self, agent: Agent, patches: Patches, adapter: JaxAdapter) -> None:
        super().__init__(agent, patches, adapter.backend)
        self._jax = adapter
        self._trained_on: IdentityMap[tuple[Any, Any]] = IdentityMap()  # The types of each model's arguments.
        adapter.evaluations.offers.append(self._in_evaluation_mode)
        adapter.backend.set_carry_over(private.copy_mask)
        patches.wrap(keras.Layer, "stateless_call", self._stateless_call)
        patches.wrap(keras.Model, private.TAKE_STATE, private.keeping_state)
        for kind in with_subclasses(private.BaseOptimizer):
            if "stateless_apply" in vars(kind):
                patches.wrap(kind, "stateless_apply", self._stateless_apply)

    def state(self) -> Iterator[State]:
        return iter(())

    def _call(self, original: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
        run = partial(super()._call, original, layer)
        if not isinstance(layer, keras.Model) or private.is_symbolic_call(args, kwargs):
            return run(*args, **kwargs)

        def apart(*args: Any, **kwargs: Any) -> Any:
            with keras.StatelessScope():
                return run(*args, **kwargs)

        return self._jax.model_calls.call(layer.name, run, args, kwargs, apart)

    def program_step(self, optimizer: Any) -> int | None:
        return None

    def _stateless_call(
        self, call: Any, layer: Any, trainable_variables: Any, non_trainable_variables: Any, *args: Any, **kwargs: Any
    ) -> Any:
        with self._agent.error_boundary:
            if layer.built and not (private.in_symbolic_scope() or self._backend.is_untouchable()):
                self._models.layer_called(layer, with_weights=False)
                variables = [*layer.trainable_variables, *layer.non_trainable_variables]
                self._name(variables, [*trainable_variables, *non_trainable_variables])
                if self._backend.records_gradients() and not self._backend.nesting.depth:
                    self._trained_on[layer] = keras.tree.map_structure(_type_of, (args, kwargs))
        return call(layer, trainable_variables, non_trainable_variables, *args, **kwargs)

    def _in_evaluation_mode(self, function: TracedFunction) -> Iterator[Any]:
        """Trace each model whose weights the function has, with `training=False`."""
        names = {each.name for each in function.roles.state}
        for model, given in self._trained_on.items():
            if not names.isdisjoint(map(self._models.known_name, model.weights)):
                types = [each for each in keras.tree.flatten(given) if isinstance(each, jax.ShapeDtypeStruct)]
                yield jax.make_jaxpr(partial(self._evaluate, model, given))(list(map(_type_of, model.variables)), types)

    def _evaluate(self, model: Any, given: Any, values: Sequence[Any], inputs: Sequence[Any]) -> None:
        arrays = iter(inputs)
        args, kwargs = keras.tree.map_structure(
            lambda each: next(arrays) if isinstance(each, jax.ShapeDtypeStruct) else each, given
        )
        kwargs.pop("return_losses", None)
        self._name(model.variables, values)
        try:
            evaluate(model, args, kwargs, list(zip(model.variables, values, strict=True)))
        except Exception as error:
            raise CannotRun(f"{model.name} raises {type(error).__name__} with training=False") from error

    def _stateless_apply(
        self, original: Any, optimizer: Any, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> Any:
        """Name the optimizer's state, and follow an eager update. A loss scaler calls this again, for its inner one."""
        apply = partial(original, optimizer, optimizer_variables, grads, trainable_variables)
        if self._inside.apply or not optimizer.built:
            return apply()
        with self._agent.error_boundary:
            weights = private.built_for(optimizer)
            self._models.gradients(optimizer, [None] * len(weights), weights)
            self._name(optimizer.variables, optimizer_variables)
            inner = private.inner_optimizer(optimizer)
            if batches := inner.gradient_accumulation_steps:
                place = list(map(id, optimizer.variables)).index(id(private.gradient_batches(inner)))
                self._name(optimizer.variables[place : place + 1], optimizer_variables[place : place + 1], batches)
        self._inside.apply = True
        try:
            if not jax_private.is_eager():
                return apply()
            skipped = trainable_variables, optimizer_variables
            return self._jax.updates.apply_eagerly(
                trainable_variables, apply, lambda result: result[0], skipped, is_whole=True
            )
        finally:
            self._inside.apply = False

    def _name(self, variables: Sequence[Any], values: Sequence[Any], period: int = 0) -> None:
        known: Mapping[int, tuple[str, Kind | None]] = self._models.roles()
        pairs = ((known.get(id(variable)), value) for variable, value in zip(variables, values, strict=False))
        tensors = {role[0]: (value, role[1]) for role, value in pairs if role and keras.ops.is_tensor(value)}
        self._jax.backend.name_arguments(tensors, period)


def _type_of(item: Any) -> Any:
    return jax.ShapeDtypeStruct(item.shape, item.dtype) if hasattr(item, "shape") and hasattr(item, "dtype") else item
