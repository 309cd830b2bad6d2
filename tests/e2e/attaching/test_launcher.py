import json
import os
import re
import socket
import urllib.request

import pytest
from support.flavours import FLAVOURS
from support.harness import BIN, PROGRAMS, ROOT, Client, eventually, free_port

import tb_debugger_plugin as tbdbg

INTROSPECT = PROGRAMS / "plain" / "introspect.py"


@pytest.mark.parametrize("target", [["inner/tool.py"], ["-m", "inner.tool"]])
def test_a_script_sees_what_python_would_show_it(spawn, python, script, tmp_path, target):
    (tmp_path / "inner").mkdir()
    script(INTROSPECT.read_text(), name="inner/tool.py")
    arguments = [*target, "--report", "x", "--", "-m", "a b", "--help"]
    assert spawn(BIN / "tb-debugger", "check", *arguments).result() == python(*arguments).result()


@pytest.mark.parametrize("flag", ["--local_rank=1", "--local-rank=1"])
@pytest.mark.parametrize("target", [["tool.py"], ["-m", "tool"]])
def test_the_rank_that_a_launcher_puts_first_reaches_the_script(spawn, python, script, flag, target):
    script(INTROSPECT.read_text(), name="tool.py")
    launched = spawn(BIN / "tb-debugger", flag, "check", *target, "--epochs=2")
    assert launched.result() == python(*target, flag, "--epochs=2").result()


@pytest.mark.parametrize(
    ("source", "status"),
    [("import sys; sys.exit(7)", 7), ("raise SystemExit('why')", 1), ("def f():\n    1 / 0\nf()", 1), ("1 +", 1)],
)
def test_the_exit_status_and_the_traceback_are_pythons(spawn, python, script, source, status):
    path = script(source)
    plain, checked = python(path), spawn(BIN / "tb-debugger", "check", path)
    assert checked.finish(status) == plain.finish(status)
    assert re.sub(r"tb-debugger: .*\n", "", checked.stderr) == plain.stderr


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["check"], "give a script"),
        (["check", "absent.py"], "can't open file 'absent.py'"),
        (["check", "--report", "absent/report.json", "train.py"], "folder that exists"),
        (["run", "--address", "nonsense", "train.py"], "must be HOST:PORT"),
        (["run", "--address", "http://localhost:6006/", "train.py"], "web port: give its --debugger_port"),
    ],
)
def test_bad_arguments_are_refused_before_the_script_runs(spawn, script, arguments, reason):
    script("print('ran')")
    process = spawn(BIN / "tb-debugger", *arguments)
    assert process.finish(2) == "" and reason in process.stderr


@pytest.mark.parametrize(("framework", "name"), [("torch", "torch"), ("tensorflow", "keras-fit")])
def test_check_raises_through_except_exception(warm, tmp_path, framework, name):
    program = PROGRAMS / "plain" / "swallowing_errors.py", FLAVOURS[name].path, "bad=1"
    process = warm(framework, "tb-debugger", "check", *program)
    assert process.finish(3) == "done\n"
    assert "sqrt(" in process.stderr and "square root of a negative number" in process.stderr
    assert json.loads((tmp_path / "tb-debugger-report.json").read_text())["format"] == 1


def test_a_full_disk_costs_the_files_but_not_the_report_or_the_status(warm, script, tmp_path):
    (tmp_path / "report.json").write_text("earlier")
    limit = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))"
    process = warm(
        "torch", "tb-debugger", "check", "--report=report.json", script(limit, FLAVOURS["torch"].statement), "bad=1"
    )
    process.finish(3)
    assert "NaN born in sqrt" in process.stderr and "cannot write" in process.stderr
    assert {path.name: path.read_text() for path in tmp_path.glob("*report*")} == {"report.json": "earlier"}


def test_a_nan_with_no_server_to_tell_is_printed_once_and_training_goes_on(warm):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        flags = f"--address=127.0.0.1:{unused.getsockname()[1]}", "--no-wait", "--break-on=nonfinite"
        process = warm("torch", "tb-debugger", "run", *flags, FLAVOURS["torch"].path, "bad=1")
        assert len(process.result()["losses"]) == 6
    assert process.stderr.count("NaN born in sqrt") == 1


@pytest.mark.xdist_group("default port")
def test_run_starts_a_tensorboard_that_ends_with_it(spawn, script, tmp_path):
    process = spawn(BIN / "tb-debugger", "run", script("import tb_debugger_plugin as t\nt.step()"))
    url = re.search(r"(http://\S+/)#debugger", process.wait_for("#debugger"))[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert json.load(opener.open(f"{url}data/plugin/debugger/comm?pos=1"))["type"] == "meta"
    process.popen.kill()
    eventually(is_default_port_closed)
    assert not (tmp_path / "tb-debugger-logs").exists()


def is_default_port_closed():
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", 6064))


@pytest.mark.xdist_group("default port")
def test_the_tensorboard_that_run_starts_records_and_the_recording_outlives_it(spawn, tmp_path):
    process = spawn(BIN / "tb-debugger", "run", "--no-wait", PROGRAMS / "plain" / "noise_until_enough.py")
    logdir = tmp_path / "tb-debugger-logs"
    assert str(logdir) in process.wait_for("started TensorBoard")
    board = Client(re.search(r"(http://\S+/)#debugger", process.wait_for("#debugger"))[1])
    board.post("record", settings={"tensors": ["noise"]})
    board.wait_for_program(lambda program: program["recording"]["frames"] > 1)
    (tmp_path / "enough").touch()
    process.finish()
    (recording,) = (logdir / "plugins/debugger/recordings").iterdir()
    assert recording.stat().st_size


@pytest.mark.xdist_group("default port")
def test_the_tensorboard_that_run_starts_does_not_block_standard_input_as_numpy_loads(spawn, script, tmp_path):
    script((PROGRAMS / "plain" / "windows_stand_in.py").read_text(), name="sitecustomize.py")
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    assert spawn(BIN / "tb-debugger", "run", "--no-wait", script("print('ran')"), env=env).finish() == "ran\n"
    assert (tmp_path / "stood in").exists()


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({}, "Give the address localhost:{},"),
        ({"debugger_port": None}, "Restart TensorBoard with --debugger_port"),
        ({"prefix": "/behind"}, "Give the port that TensorBoard got as --debugger_port"),
    ],
)
def test_the_web_port_as_the_address_is_named_as_the_mistake(start_tensorboard, spawn, script, options, remedy):
    board = start_tensorboard(**options)
    process = spawn(BIN / "tb-debugger", "run", f"--address=localhost:{board.port}", script("print('ran')"))
    assert process.finish(2) == ""
    (line,) = process.stderr.splitlines()
    assert "web port" in line and remedy.format(board.debugger_port) in line
    with pytest.raises(ConnectionError, match="web port"):
        tbdbg.attach(f"localhost:{board.port}")


def test_a_program_that_does_not_wait_is_told_of_the_web_port_when_tensorboard_comes(start_tensorboard, spawn, script):
    port = free_port()
    path = script("print('running')\ninput()")
    process = spawn(BIN / "tb-debugger", "run", "--no-wait", f"--address=localhost:{port}", path)
    process.wait_for("running")
    board = start_tensorboard(port=port)
    assert board.address in process.wait_for("web port")
    process.tell()
    process.finish()
    assert process.stderr.count("web port") == 1
