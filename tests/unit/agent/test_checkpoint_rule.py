"""Which lenient loads are findings, by their keys alone."""

import pytest

from tb_debugger_plugin.agent.contract import Load
from tb_debugger_plugin.agent.faults.options import FaultOptions
from tb_debugger_plugin.agent.session import Session
from tb_debugger_plugin.schema.catalog import Line


def keys(prefix, layers=6):
    return [f"{prefix}{layer}.{kind}" for layer in range(layers) for kind in ("weight", "bias")]


BODY, HEAD, LORA = keys("body."), keys("head.", 1), keys("body.lora.", 2)


def findings_of(model, *checkpoints, line=Line("train.py", 7)):  # noqa: B008
    session = Session(FaultOptions(frozenset()), detach=lambda: None, has_server=False)
    for each in checkpoints:
        matched, missing = ({key: key for key in model if (key in each) == is_in} for is_in in (True, False))
        load = Load(matched, missing, [key for key in each if key not in model], line)
        session.health.data.checkpoint_loaded(True, lambda: load)  # noqa: B023
        session.health.data.program_ended()
    return [each.text for each in session.program.findings.standing.values()]


@pytest.mark.parametrize(
    ("model", "checkpoints", "text"),
    [
        (BODY, [keys("module.body.")], '12 more would match without the prefix "module."'),
        (BODY + HEAD, [keys("")], '12 more would match with the prefix "body." added'),
        (BODY, [keys("encoder.")], 'with the prefix "body." in the place of "encoder."'),
        (BODY + HEAD, [keys("body._orig_mod.") + HEAD], "matched 2 of the model's 14 keys"),
        (BODY, [["state_dict", "epoch"]], "has 2 other keys, such as state_dict"),
        (BODY + LORA, [BODY, keys("base.body.lora.", 2)], '4 more would match without the prefix "base."'),
        (BODY, [[]], "was given none"),
        (BODY + HEAD, [keys("lora.", 1) + [f"{each}.scale" for each in BODY]], "has 14 other keys"),
        (BODY, [BODY, keys("module.body.")], "matched 0"),
    ],
)
def test_a_load_that_matches_few_keys_says_what_would_match(model, checkpoints, text):
    (found,) = findings_of(model, *checkpoints)
    assert text in found


@pytest.mark.parametrize(
    ("model", "checkpoints"),
    [
        pytest.param(BODY + HEAD, [BODY + keys("fc.", 1)], id="a new head"),
        pytest.param(BODY + keys("head.", 9), [BODY + keys("decoder.", 9)], id="a large new head"),
        pytest.param(BODY, [BODY + keys("teacher.body.", 60)], id="a larger checkpoint"),
        pytest.param(keys("body.", 60) + LORA, [LORA], id="an adapter"),
        pytest.param(BODY, [BODY[:2], BODY[2:], HEAD], id="shards"),
        pytest.param(BODY, [keys("module.body."), BODY], id="a second try"),
        pytest.param(BODY, [BODY, []], id="nothing more to load"),
    ],
)
def test_a_load_that_is_meant_to_be_partial_is_no_finding(model, checkpoints):
    assert findings_of(model, *checkpoints) == []


def test_a_librarys_own_load_is_no_finding():
    assert findings_of(BODY, keys("module.body."), line=None) == []
