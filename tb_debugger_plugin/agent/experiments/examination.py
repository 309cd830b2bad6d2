"""Running all experiments on the update that is being checked, and making findings of what they find."""

import os
from collections.abc import Callable
from functools import cache, partial

from ...schema.catalog import MADE_HERE, STEP_START, is_worth_entering, library_line, user_line
from ...schema.control import Breakpoint
from ...schema.health import Examined, Finding, Rule
from ..contract import CannotRun, FrameworkAdapter, OffersExperiments
from ..program import Program
from ..stacks import current_stack
from .evaluation import random_in_eval
from .examples import mixes_examples
from .positions import sees_future, sees_padding
from .results import Found, NotFound
from .trials import NoEffect, Trials

EXPERIMENTS: tuple[Rule, ...] = ("sees_future", "mixes_examples", "sees_padding", "random_in_eval")


def examine(program: Program, adapter: FrameworkAdapter, on_begin: Callable[[Rule], None]) -> list[Examined]:
    """Return what each of `EXPERIMENTS` has come to, and add their findings to the program's. It never raises."""
    if not isinstance(adapter, OffersExperiments):
        return [Examined(each, "not_examined", "its passes cannot be run op by op") for each in EXPERIMENTS]

    @cache
    def trials() -> Trials:
        return Trials(adapter.trained_pass(), lambda layer: info.op if (info := program.publisher.known(layer)) else "")

    experiments: list[Callable[[], Found | NotFound]] = [
        *(partial(_look_for_leak, each, trials) for each in (sees_future, mixes_examples, sees_padding)),
        lambda: random_in_eval(adapter.evaluation_passes(), lambda: trials().flow),
    ]
    results = []
    for rule, experiment in zip(EXPERIMENTS, experiments, strict=True):
        on_begin(rule)
        with program.error_boundary.attempt("run an experiment") as attempt:
            try:
                answer = experiment()
            except (CannotRun, NoEffect) as reason:
                answer = NotFound("not_examined", str(reason))
        if attempt.failure:
            answer = NotFound("not_examined", f"the debugger failed: {attempt.failure}")
        if isinstance(answer, Found):
            program.findings.add(_finding(program, rule, answer))
        results.append(Examined(rule, "found") if isinstance(answer, Found) else Examined(rule, *answer))
    program.findings.flush()
    return results


def _look_for_leak(experiment: Callable[[Trials], Found | NotFound], trials: Callable[[], Trials]) -> Found | NotFound:
    if not trials().flow.predictions:
        raise NoEffect("no weight was seen to lead from the batch to the loss")
    answer = experiment(trials())
    if isinstance(answer, NotFound) and answer.outcome == "passed" and (zeros := trials().all_zeros):
        raise NoEffect(f"a weight of {zeros[0].layer or 'the model'} is still all zeros, and hides what feeds it")
    return answer


def _finding(program: Program, rule: Rule, found: Found) -> Finding:
    origin = found.origin
    line = found.line or user_line(found.stack + program.wired_at.get(origin.layer, ()))
    info = program.publisher.known(origin.layer)
    kind = info.op if info else ""
    layer = kind if origin.layer == "output" else f"{origin.layer} ({kind})" if kind else origin.layer
    place = layer and f" in {layer}"
    if (inner := library_line(found.stack)) and is_worth_entering(inner.file, ""):
        place += f", at {os.path.basename(inner.file)}:{inner.line}"
    made = info.stack[-1] if info and info.stack and info.stack[-1].function == MADE_HERE else None
    if made and line in current_stack():  # It also makes this update, so it only starts a trainer.
        line = made
    elif made and line and made.line != line.line:
        place += f". The layer was made at {os.path.basename(made.file)}:{made.line}"
    text = f"{found.evidence} It begins at {origin.name}{place}."
    tensor, step = origin.layer if info else STEP_START, program.steps.moment.step
    return Finding(rule, tensor, text, step, line, Breakpoint(tensor), 1, origin.layer, found.remedy, found.leak)
