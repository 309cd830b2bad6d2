"""Which exits stand for an exception."""

import argparse
import sys

import pytest
from absl import app, flags

from tb_debugger_plugin.agent.faults.exceptions.tracebacks import behind


def handling(error, leave):
    try:
        raise error
    except BaseException:
        leave()


def cause_of(program, *arguments):
    with pytest.raises(SystemExit) as caught:
        program(*arguments)
    found = behind(caught.value)
    return None if found is caught.value else type(found)


@pytest.mark.parametrize("status", [1, 2, "it failed"])
def test_a_failing_exit_stands_for_what_it_handles(status):
    assert cause_of(handling, KeyError(), lambda: sys.exit(status)) is KeyError


def test_an_exit_that_follows_another_stands_for_what_that_handled():
    assert cause_of(handling, KeyError(), lambda: handling(SystemExit(1), lambda: sys.exit(9))) is KeyError


def test_a_plain_exit_a_success_and_ctrl_c_stand_for_nothing():
    assert cause_of(sys.exit, 1) is None
    assert cause_of(handling, KeyError(), sys.exit) is None
    assert cause_of(handling, KeyError(), lambda: handling(KeyboardInterrupt(), lambda: sys.exit(1))) is None


def test_a_usage_error_stands_for_nothing():
    parser = argparse.ArgumentParser()
    parser.add_argument("--rate", type=lambda text: float(text))
    assert cause_of(parser.parse_args, ["--rate=fast"]) is None
    assert cause_of(handling, KeyError(), lambda: parser.error("no such model")) is None
    assert cause_of(handling, app.UsageError("too many arguments"), lambda: app.usage(exitcode=1)) is None
    flags.DEFINE_float("rate_of_this_test", 0.1, "")
    assert cause_of(app.parse_flags_with_usage, ["train", "--rate_of_this_test=fast"]) is None


def test_hydras_own_errors_are_looked_behind_if_the_program_met_them(monkeypatch, tmp_path):
    hydra = pytest.importorskip("hydra")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hydra.core.utils.configure_log", lambda *_: None)
    monkeypatch.setattr("hydra._internal.utils.is_under_debugger", lambda: False)

    def task(_):
        hydra.utils.instantiate({"_target_": "math.sqrt", "_args_": [-1]})

    task.__module__ = "__main__"
    main = hydra.main(version_base=None)(task)
    monkeypatch.setattr(sys, "argv", ["train"])
    assert cause_of(main) is ValueError
    monkeypatch.setattr(sys, "argv", ["train", "absent=1"])
    assert cause_of(main) is None
