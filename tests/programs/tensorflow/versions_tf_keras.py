"""The parts of tf_keras that the debugger looks at. Tests copy this file to that name."""

from types import SimpleNamespace

__version__ = "2.19.0"


class Layer:
    pass


class Optimizer:
    pass


class LegacyOptimizer:
    pass


layers = SimpleNamespace(Layer=Layer)
optimizers = SimpleNamespace(Optimizer=Optimizer, legacy=SimpleNamespace(Optimizer=LegacyOptimizer))
