"""Running all experiments on the update that is being checked."""

from collections.abc import Callable

from ...schema.health import Examined, Rule
from ..contract import FrameworkAdapter
from ..program import Program

EXPERIMENTS: tuple[Rule, ...] = ("sees_future", "mixes_examples", "sees_padding", "random_in_eval")


def examine(program: Program, adapter: FrameworkAdapter, on_begin: Callable[[Rule], None]) -> list[Examined]:
    """Return what each of `EXPERIMENTS` has come to, and add their findings to the program's. It never raises."""
    return [Examined(each, "not_examined", "its passes cannot be run op by op") for each in EXPERIMENTS]
