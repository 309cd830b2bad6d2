"""A NaN in a model's output is a fault only of a program that never trains, and not if the program means it."""

import json

import numpy as np
import pytest
from support.least_squares import LeastSquares

from tb_debugger_plugin.agent import contract
from tb_debugger_plugin.agent.faults.nonfinite import intent
from tb_debugger_plugin.agent.faults.nonfinite.origins import Flow, TracedOp
from tb_debugger_plugin.agent.values import Flaws, Value
from tb_debugger_plugin.schema.catalog import Line

DATA = np.array([[1.0, -2.0]])


class Inferring(LeastSquares):
    def __init__(self, tmp_path, source="model(x)"):
        super().__init__(break_on=["nonfinite"], on_fault="exit", report=tmp_path / "report.json")
        (tmp_path / "program.py").write_text(source)
        self.stack = (Line(str(tmp_path / "program.py"), 1, "<module>"),)

    def infer(self, batch, is_used=False):
        self._input, call = batch, contract.ModelCall("model", False, False)
        self.session.model_called(call)
        assert self.session.faults.wants_output(call)
        self.session.faults.nonfinite_output(self, contract.BadOutput("output", None, self.stack, is_used))
        return self

    def find_origin(self, suspect):
        flows, output = [Flow(Flaws(), Value(DATA), label="the model's input")], Value(np.array([[1, np.nan]]))
        op = TracedOp("sqrt", "sqrt", "forward", self.stack, output.flaws(), output, flows)
        return contract.OriginTrace(op, batch=contract.Batch({"input": Value(self._input)}, self.session.moment))

    def verdict(self):
        self.session.program_ended(None, None, is_final=True)
        rules = [each.rule for each in self.session.program.findings.standing.values()]
        return self.session.faults.responder.count, rules


def test_the_first_bad_output_is_reported_at_once_and_stands_for_all(tmp_path, capsys):
    program = Inferring(tmp_path).infer(DATA)
    said = capsys.readouterr().err
    assert "NaN born in sqrt (forward) at step 0" in said and "input0 (the model's input): " in said
    assert "update" not in said and "skip" not in said
    assert json.loads((tmp_path / "report.json").read_text())["reached"] == "the model's output"
    assert program.infer(DATA).verdict() == (1, []) and program.session.faults.outputs.bad == 2


@pytest.mark.parametrize(
    ("batch", "rules"), [(DATA, ["unused_nonfinite"]), (DATA * np.nan, []), (DATA * 1e30, []), (DATA * 0, [])]
)
def test_training_takes_the_fault_back_and_leaves_a_finding_unless_the_input_was_made_up(tmp_path, batch, rules):
    assert Inferring(tmp_path).infer(batch).train(2).verdict() == (0, rules)
    assert not list(tmp_path.glob("report*"))


def test_a_bad_output_after_training_is_a_finding_with_a_full_report(tmp_path, capsys):
    assert Inferring(tmp_path).train(2).infer(DATA).infer(DATA).verdict() == (0, ["unused_nonfinite"])
    assert capsys.readouterr().err.count("From there to the model's output") == 1


@pytest.mark.parametrize(
    ("batch", "is_used", "faults"), [(DATA * np.nan, False, 0), (DATA, False, 1), (DATA * 0, True, 1)]
)
def test_a_pass_on_unfilled_memory_is_no_fault_unless_it_is_used(tmp_path, batch, is_used, faults):
    assert Inferring(tmp_path, "model(torch.empty(2))").infer(batch, is_used).verdict() == (faults, [])


@pytest.mark.parametrize(
    ("source", "expects"),
    [
        ("def f():\n    out = model(x)\n    return np.nanmean(out)", True),
        ("def f():\n    out = np.nan_to_num(model(x).numpy())", True),
        ("def f():\n    out = model(x)\n    return out[~np.isnan(out)]", True),
        ("def f():\n    out = model(x)\n    return torch.where(out.isfinite(), out, 0)", True),
        ("def f():\n    out = model(np.nan_to_num(x))", False),
        ("def f(x=np.nan_to_num(x)):\n    out = model(x)  # nanmean", False),
        ("def f():\n    out = model(x)\ndef g():\n    np.nanmean(out)", False),
        ("def f():\n    out = model(x)\n    print(np.isnan(out).any())", False),
    ],
)
def test_code_that_goes_on_to_a_function_for_nans_expects_them(tmp_path, source, expects):
    (tmp_path / "program.py").write_text(source)
    assert intent.expects_nans((Line(str(tmp_path / "program.py"), 2, "f"),)) == expects


@pytest.mark.parametrize(
    ("source", "is_blank"),
    [
        ("x = torch.empty(2)\nmodel(x.to(device))", True),
        ("self.probe = torch.Tensor(2)\nmodel(self.probe)", True),
        ("results = torch.empty(2)\nmodel(x)", False),
        ("x = torch.empty(2)\nmodel(x)\nx.copy_(batch)", False),
    ],
)
def test_only_a_tensor_that_is_passed_on_unfilled_is_a_blank(tmp_path, source, is_blank):
    (tmp_path / "program.py").write_text(source)
    assert intent.passes_blank((Line(str(tmp_path / "program.py"), 2, "<module>"),)) == is_blank
