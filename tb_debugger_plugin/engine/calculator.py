"""The evaluation of expressions for watches, the viewer and Set value, and of the variables that they name.

The engine's lock is never held while computing or while waiting for a program.
"""

import math
from dataclasses import replace

import numpy as np
from msgspec import Struct, structs

from ..schema.decisions import NoValueYet
from ..schema.moment import older_note
from ..schema.value_report import Report
from ..schema.variables import AnyVariables, Listing
from ..tensors import evaluation, expressions
from ..tensors.dtypes import Array, is_text, name_of
from ..tensors.libraries import OperandInfo
from ..tensors.names import COMPUTED, steps_of
from ..tensors.summary import summarize
from . import inspection
from .commands import Stale
from .debugger import Debugger
from .program import Program
from .store import Sample

_KEPT_AT_SAVED_STOP = 16  # Its store has no budget, so it keeps only the latest few results.


class _Prepared(Struct, frozen=True):
    """An expression with a sample for each of its operands."""

    expression: expressions.Expression
    samples: list[Sample]
    older: str


class Calculator:
    """The evaluator for one request, at the program's present stop. It is also the `names.Scope` of one frame."""

    def __init__(self, debugger: Debugger, program: Program, frame: int | None) -> None:
        # `frame` is a place in the stop's stack. Without it, the stop's own frame is taken.
        self._debugger, self._program = debugger, program
        with debugger.lock:
            self._stop, self._link, self._link_stop = program.stop, program.link, program.link_stop
            self._moment, self._cache = program.moment, program.computed
        stop = self._stop
        self._frame = stop.own_frame if stop and frame is None else frame or 0
        self._line = stop.stack[self._frame] if stop and 0 <= self._frame < len(stop.stack) else None
        self.shadows = stop is not None and stop.reason == "line"
        self._variables: dict[str, Sample] = {}

    def listing(self, stop: int, path: str, start: int) -> Listing:
        if self._stop is None or self._stop.id != stop or self._link is None:
            raise Stale("the program has moved on")
        if self._line is None or start < 0:
            raise ValueError("the stop has no such frame or page")
        return self._link.list_variables(self._link_stop, self._frame, path, start)

    def reach(self, steps: list[str], needs_numbers: bool) -> int:
        if self._link is None or self._line is None:
            return AnyVariables().reach(steps, needs_numbers) if self._stop is None else 0
        key = self._frame, f"${''.join(steps)}"
        if (sample := self._cache.get(key)) is None:
            if (report := self._link.read_variable(self._link_stop, self._frame, "".join(steps))) is None:
                return 0
            sample = self._cache[key] = Sample.of(self._program.id, report)
        if needs_numbers and sample.info.why_no_value:
            return 0
        self._variables[sample.name] = sample
        return len(steps_of(sample.name.removeprefix(COMPUTED)))

    def show(self, text: str) -> tuple[str, str]:
        """Return a watch's result, and which of its operands are older."""
        prepared = self._prepare(text)
        result = self._evaluate(prepared, keeps=False)
        return result if isinstance(result, str) else evaluation.show(_array(result)), prepared.older

    def value(self, text: str) -> tuple[Array, str]:
        prepared = self._prepare(text)
        return inspection.whole(self._debugger, self._sample(prepared)), prepared.older

    def history(self, text: str) -> list[Sample]:
        """Return the values that the viewer has had of the expression in this function, and last the present one."""
        name, store = COMPUTED + text, self._debugger.store_of(self._program)
        now = self._cache.get((self._frame, name))
        if self._stop and (now is None or store.get(now.id) is None):
            now = self._cache[self._frame, name] = self._keep(name, self._sample(self._prepare(text)))
        with self._debugger.lock:
            earlier = [each for each in store.history(self._program.id, name) if not now or each.stop != now.stop]
        if now is None and not earlier:
            raise ValueError("an expression or a variable can be shown only while the program is paused")
        last = now or earlier[-1]
        return [each for each in earlier if _function_of(each) == _function_of(last)] + ([now] if now else [])

    def _keep(self, name: str, computed: Sample) -> Sample:
        program, store = self._program, self._debugger.store_of(self._program)
        sample = replace(computed, name=name, stop=self._stop.id if self._stop else None, frame=self._line)
        with self._debugger.lock:
            if program.stop is not self._stop:
                raise Stale("the program has moved on")
            store.add(sample)
            program.held += [sample] if sample.handle is not None else []
            if program.capabilities.is_saved:
                store.trim(program.id, lambda each: each.startswith(COMPUTED), _KEPT_AT_SAVED_STOP)
        return sample

    def _prepare(self, text: str) -> _Prepared:
        program = self._program
        expression = expressions.parse(text, program.resolve, self if program.capabilities.has_variables else None)
        samples = [self._sample_of(name, back) for name, back in expression.operands]
        for place in expression.tested_for_none:
            name = samples[place].name
            if self._stop and name in self._stop.has_gradient:
                info = OperandInfo(is_none=not self._stop.has_gradient[name], why_no_value=f"{name} is not read")
                samples[place] = self._without_value(name, info)
        labels = (f"prev({name})" if back else name.removeprefix(COMPUTED) for name, back in expression.operands)
        moments = {label: each.moment for label, each in zip(labels, samples, strict=True)}
        return _Prepared(expression, samples, older_note(moments, self._moment))

    def _sample_of(self, name: str, back: int) -> Sample:
        """Return an operand. The lack of a value is an error only if that is used, as it may not be after an `and`."""
        program = self._program
        if name.startswith(COMPUTED):
            if name not in self._variables:
                raise ValueError(f"{name[1:]} can be read only while the program is paused")
            return self._variables[name]
        with self._debugger.lock:
            sample = self._debugger.store_of(program).latest(program.id, name, back)
        if sample is None:
            why = f"this saved stop has no {'earlier ' * back}value of {name}" if program.capabilities.is_saved else ""
            return self._without_value(name, OperandInfo(why_no_value=why or str(NoValueYet(name, back))))
        return sample

    def _without_value(self, name: str, info: OperandInfo) -> Sample:
        return Sample(self._program.id, name, self._moment, "", (), info=info)

    def _sample(self, prepared: _Prepared) -> Sample:
        """Return the result, which is of the same moment as its oldest operand."""
        if prepared.expression.is_one_operand and not prepared.samples[0].info.why_no_value:
            return prepared.samples[0]
        result = self._evaluate(prepared, keeps=True)
        operands = zip(prepared.samples, prepared.expression.operands, strict=True)
        present = (each for each, (_, back) in operands if not back)
        moment = next((each.moment for each in present if each.moment != self._moment), self._moment)
        if isinstance(result, Report):
            return replace(Sample.of(self._program.id, result), moment=moment)
        array = _array(result)
        summary = None if is_text(array) else summarize(array)
        return Sample(self._program.id, "", moment, name_of(array), array.shape, summary, array)

    def _evaluate(self, prepared: _Prepared, keeps: bool) -> Report | str | Array:
        """Compute the expression here, or in the program if an operand is very large."""
        operands = [self._operand(each) for each in prepared.samples]
        infos = [
            structs.replace(each.info, library=each.info.library or self._program.framework)
            for each in prepared.samples
        ]
        arrays = [each for each in operands if not isinstance(each, int)]
        if self._link and len(arrays) < len(operands):
            return self._link.evaluate(self._link_stop, prepared.expression.python, operands, infos, keeps)
        return evaluation.evaluate_with(prepared.expression, arrays, infos, self._moment.step)

    def _operand(self, sample: Sample) -> int | Array:
        if sample.info.why_no_value:
            return np.empty(0)
        value, handle = sample.value, sample.handle
        stays = self._program.capabilities.is_saved or math.prod(sample.shape) > inspection.FETCHED or not sample.id
        if value is None and self._stop and handle is not None and stays:
            return handle
        return inspection.whole(self._debugger, sample)


def _array(result: Report | str | Array) -> Array:
    if isinstance(result, Report | str):
        raise ValueError("the program gave a malformed answer")
    return result


def _function_of(sample: Sample) -> tuple[str, str] | None:
    return (sample.frame.file, sample.frame.function) if sample.frame else None
