import json

import numpy as np
import pytest
from support.flavours import FLAVOURS, expected
from support.harness import PROGRAMS


@pytest.mark.parametrize("flavour", FLAVOURS.values(), ids=FLAVOURS)
def test_a_pass_run_again_on_other_rows_gives_their_loss_and_outputs_and_leaves_the_training_alone(warm, flavour):
    process = warm(flavour.framework, "tb-debugger", "check", PROGRAMS / "plain" / "rerun_pass.py", flavour.path)
    (reversed_rows, first_row), printed = map(json.loads, process.finish().splitlines())
    steps, weight = expected()
    np.testing.assert_allclose(reversed_rows[0], steps[2]["loss"], rtol=1e-3)
    np.testing.assert_allclose(reversed_rows[1], steps[2]["hidden"][::-1], rtol=1e-3)
    np.testing.assert_allclose(first_row[1], steps[2]["hidden"][[0] * 4], rtol=1e-3)
    assert first_row[0] != pytest.approx(steps[2]["loss"], rel=0.01)
    np.testing.assert_allclose(printed["losses"], [each["loss"] for each in steps], rtol=1e-3)
    np.testing.assert_allclose(printed["weight"], weight, rtol=1e-3)
