import stat

from support.harness import BIN, PROGRAMS

PLAIN = "import tb_debugger_plugin as tbdbg\ntbdbg.watch('hf_' + 'aB3' * 12, 1234.5)\ntbdbg.step()"


def test_the_log_has_a_faulty_steps_events_in_order_with_the_demands_and_the_modes(spawn, tmp_path):
    command = BIN / "tb-debugger", "check", PROGRAMS / "pytorch" / "regression.py", "bad=5"
    spawn(*command, env={"TB_DEBUGGER_LOG": "debugger.log"}).finish(3)
    log = tmp_path / "debugger.log"
    lines = [line.split(" ", 3)[3] for line in log.read_text().splitlines()]
    last_step = lines[max(place for place, line in enumerate(lines) if "model_called" in line and "event" in line) :]
    remaining = iter(last_step)
    for start in ("event: model_called", "event: backward_began", "faults: loss_computed", "faults: check", "mode: "):
        assert any(line.startswith(start) for line in remaining), (start, last_step)
    assert any(line.startswith("demand: continue until_nan") for line in lines)
    assert stat.S_IMODE(log.stat().st_mode) == 0o600


def test_the_log_on_stderr_has_no_value_and_no_secret(spawn, script):
    process = spawn(BIN / "tb-debugger", "check", script(PLAIN), env={"TB_DEBUGGER_LOG": "-"})
    process.finish()
    assert "event: before_watch(" in process.stderr and "event: request_step()" in process.stderr
    assert "1234.5" not in process.stderr and "aB3aB3" not in process.stderr


def test_a_log_that_cannot_be_written_is_said_so_once_and_the_program_runs_on(spawn, script):
    command = BIN / "tb-debugger", "check", script(PLAIN, "print('done')")
    process = spawn(*command, env={"TB_DEBUGGER_LOG": "no/such/folder/log"})
    assert process.finish() == "done\n"
    assert process.stderr.count("cannot write TB_DEBUGGER_LOG=no/such/folder/log: No such file") == 1
