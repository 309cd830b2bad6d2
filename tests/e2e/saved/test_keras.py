"""A saved stop of a Keras or TensorFlow job is restored in another process, and must give the job's own loss."""

import json
from importlib.metadata import version

import pytest
from support.harness import PROGRAMS

FIT = PROGRAMS / "keras" / "restored_fit.py"
CASES = PROGRAMS / "keras" / "saved_on_tensorflow.py"
WAYS = {"tensorflow": ["default", "eager", "many", "xla"], "keras-torch": ["default"]}


@pytest.mark.parametrize("framework", WAYS)
def test_a_stop_from_fit_gives_the_failing_loss_again(warm, framework):
    saved = warm(framework, FIT, "save", *WAYS[framework]).result()
    restored = warm(framework, FIT, "restore", *WAYS[framework]).result()
    for name, report in saved.items():
        plain = report["plain"]
        assert (report["step"], report["origin"]["phase"]) == (3, "backward"), name
        assert report["examples"] == [{"row": 3, "index": 27, "part": 0}], name
        assert report["recent"][-1]["learning_rate"] == pytest.approx(0.01), name
        assert any(key.endswith("/kernel.grad") for key in report["shapes"]), name
        outputs = {key.rpartition("/")[2].rstrip("_0123456789"): each for key, each in report["shapes"].items()}
        assert outputs["batch_normalization"] == [8, 8], name
        assert any("dropout" in key and key.endswith(".grad") for key in report["shapes"]), name
        if framework == "keras-torch":
            assert restored[name] == plain
        else:
            assert restored[name]["loss"] == pytest.approx(plain["loss"], rel=1e-4), name
            # A bias ahead of batch norm has only rounding for a gradient, which Adam blows up.
            for place, (one, other) in enumerate(zip(restored[name]["state"], plain["state"], strict=True)):
                assert place in (2, 5) or one == pytest.approx(other, rel=1e-3, abs=1e-5), (name, place)


def test_a_stop_from_a_custom_loop_gives_the_failing_loss_again(warm):
    saved = warm("tensorflow", CASES, "save_loops").result()
    restored = warm("tensorflow", CASES, "restore_loops").result()
    assert len(saved) == 4
    for name, report in saved.items():
        assert report["examples"] == [{"row": 3, "index": None, "part": 0}], name
        assert restored[name] == pytest.approx([report["loss"], 3, 0.01], rel=1e-4), name


def test_a_model_that_does_not_fit_is_refused_before_anything_changes(warm):
    expected = [
        "is float32 [4, 9], but the saved",
        "several saved models fit this Keras model",
        "no saved weight starts with 'middle'",
        "has no weights yet",
        "it has 1 random generators",
        "it is SGD, but the saved one is LossScaleOptimizer",
        "the optimizer does not fit the saved one",
        "this stop holds no tf.Module",
    ]
    for text, part in zip(warm("tensorflow", CASES, "misfits").result(), expected, strict=True):
        assert part in text


def test_a_bad_update_is_saved_with_the_state_from_before_it(warm):
    for before, restored in warm("tensorflow", CASES, "bad_updates").result():
        assert restored == before


def test_skipping_trains_on_with_clean_state_and_exiting_lets_finally_run(warm, tmp_path):
    case = CASES, "a_bad_batch_in_every_way"
    skipping = warm("tensorflow", "tb-debugger", "check", "--on-fault", "skip", *case)
    *skipped, without = json.loads(skipping.finish(3).splitlines()[-1])
    for each in skipped:
        assert each == pytest.approx(without, abs=1e-5)
    assert skipping.stderr.count("example 11 of the arrays") == 4
    assert warm("tensorflow", "tb-debugger", "check", *case).finish(3) == "finally\n"
    assert json.loads((tmp_path / "tb-debugger-report.json").read_text())["examples"][0]["index"] == 11

    debugged = warm("tensorflow", "tb-debugger", "check", "--on-fault", "pdb", *case)
    debugged.tell("p 'rows', len(x), all(np.isfinite(each).all() for each in model.get_weights())\nquit")
    assert "('rows', 40, True)" in debugged.finish(3)


def test_under_run_a_stop_shows_the_guilty_example(board, debug):
    debug("tensorflow", CASES, arguments=["a_guilty_example"])
    board.next_stop()
    examples = board.go("until_nonfinite")["origin"]["examples"]
    assert (examples["worst_first"], examples["labels"]) == ([{"row": 3, "index": 27}], "labels")
    assert board.value(examples["tensor"])[3, 0] == 77


@pytest.mark.skipif(version("keras").startswith("3.10."), reason="its fit takes the batch inside the graph")
def test_a_run_that_was_not_armed_shows_the_example_that_made_its_graph_raise(board, debug):
    program = debug("tensorflow", CASES, arguments=["a_label_out_of_range"])
    board.next_stop()
    board.command("continue")
    program.finish(1)
    origin = board.wait_for_status("failed")["last_stop"]["origin"]
    assert origin["examples"]["worst_first"] == [{"row": 5, "index": 37}], origin["examples"]["text"]
    assert board.value("labels")[5] == 5
