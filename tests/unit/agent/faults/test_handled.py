import math
from typing import NamedTuple

from tb_debugger_plugin.agent.faults.nonfinite.handled import Results


class Scalar(NamedTuple):
    number: float
    inputs: tuple = ()
    is_computed: bool = True


RESULTS = Results(lambda each: math.isnan(each.number), lambda each: each.inputs, lambda each: each.is_computed)


def unhandled(*values):
    return RESULTS.first_unhandled(RESULTS.loose_ends(values))


def test_a_nan_that_later_code_has_cleaned_is_dealt_with():
    loss = Scalar(math.nan)
    assert unhandled(loss, Scalar(0.0, (loss,))) is None


def test_a_nan_in_a_running_total_is_put_down_to_the_value_that_newly_went_bad():
    loss, total = Scalar(math.nan), Scalar(math.nan, is_computed=False)
    assert unhandled(loss, Scalar(math.nan, (total, loss))) is loss


def test_a_total_that_was_nan_already_does_not_count_again():
    loss, total = Scalar(1.0), Scalar(math.nan, is_computed=False)
    assert unhandled(loss, Scalar(math.nan, (total, loss))) is None
