"""The rows, indices and recent numbers of a Keras or TensorFlow fault are the program's own."""

from importlib.metadata import version

import numpy as np
import pytest
from support.harness import PROGRAMS

CASES = PROGRAMS / "keras" / "guilty_examples_on_tensorflow.py"


@pytest.mark.parametrize("framework", ["tensorflow", "keras-torch"])
def test_fit_on_arrays_names_the_guilty_examples_indices(warm, framework):
    reports = warm(framework, PROGRAMS / "keras" / "guilty_examples.py").result()
    found = {name: sorted(each["index"] for each in report["examples"]) for name, report in reports.items()}
    assert found == dict.fromkeys(reports, [29]) | {"short": [42], "two": [17, 21]}  # noqa: RUF024
    assert reports["passes"]["examples"] == [{"row": 5, "index": 29, "part": 1}]
    assert reports["passes"]["recent"][0]["gradient_norm"] is None
    assert reports["late"]["step"] >= 6
    assert len(reports["short"]["batch"]["input"]) == 4
    for name, key in {"shuffled": "input", "split": "input", "list": "input.1", "dict": "input.right"}.items():
        assert reports[name]["batch"][key][reports[name]["examples"][0]["row"]][0] == 77


def test_an_index_that_cannot_be_known_is_not_given(warm):
    reports = warm("tensorflow", CASES, "unknown_indices").result()
    for report in reports.values():
        assert report["examples"] == [{"row": 5, "index": None, "part": 0}]
        assert "place in the data set is not known" in report["examples_note"]
    assert "examples 29, 40 of the arrays" in reports["twice"]["examples_note"]


@pytest.mark.skipif(version("keras").startswith("3.10."), reason="its fit shares the batch out inside the graph")
def test_a_row_counts_through_the_shares_of_all_replicas(warm):
    report = warm("tensorflow", CASES, "replicas").result()["mirrored"]
    assert report["examples"] == [{"row": 5, "index": 29, "part": 0}]
    assert report["batch"]["loaded.0"] == report["batch"]["input"] + report["batch"]["input@2"]


def test_rows_and_passes_are_found_where_shapes_do_not_show_them(warm):
    for name, report in warm("tensorflow", CASES, "hidden_rows_and_passes").result().items():
        assert report["examples"] == [{"row": 5, "index": None, "part": int("passes" in name)}], name
        assert next(iter(report["batch"].values()))[5][0] == 77, name
        assert len(report["batch"]) == (1 if "sum" in name else 2), name


def test_recent_steps_have_the_programs_own_loss_norm_and_rate(warm):
    for name, report in warm("tensorflow", CASES, "recent_steps").result().items():
        assert [each["step"] for each in report["recent"]] == [0, 1, 2, 3], name
        recent = [[each["loss"], each["gradient_norm"], each["learning_rate"]] for each in report["recent"]]
        np.testing.assert_allclose(np.array(recent, float), report["own"], rtol=1e-4, err_msg=name)


def test_an_error_inside_a_graph_names_its_op_layer_inputs_and_example(warm):
    reports = warm("tensorflow", CASES, "errors_in_graphs").result()
    for name, report in reports.items():
        assert (report["kind"], report["step"], len(report["batch"]["input"])) == ("exception", 5, 4), name
        assert len(report["batch"]["labels"]) == 4, name
    for name in ("label", "many", "token"):
        assert reports[name]["examples"] == [{"row": 2, "index": 42, "part": 0}], name
    assert reports["label"]["inputs"][0]["label"] == "input 0 of SparseSoftmaxCrossEntropyWithLogits"
    assert reports["token"]["origin"]["layer"] == "net/words"
    assert "net/head" not in reports["token"]["shapes"]
    shape = reports["shape"]
    assert shape["origin"]["layer"] == "net/fold"
    assert shape["origin"]["source"].endswith("# folds")
    assert shape["shapes"]["origin.input0"] == shape["shapes"]["net/first"] == [4, 4]
    assert "net/last" not in shape["shapes"]
    assert shape["examples"] == []
