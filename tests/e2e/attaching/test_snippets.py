"""The code that the tab and the docs show."""

import json
import os
import re
import shlex

import numpy as np
import pytest
from support.flavours import FLAVOURS
from support.harness import BIN, PROGRAMS, ROOT, eventually, free_port

from tb_debugger_plugin.tensors import evaluation, expressions, slicing
from tb_debugger_plugin.tensors.libraries import OperandInfo

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
TORCH = FLAVOURS["torch"].path.read_text()


def blocks(language):
    return [block for page in PAGES for block in re.findall(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


COMMANDS = [shlex.split(line, comments=True) for block in blocks("sh") for line in block.splitlines()]


def commands(program):
    """Return each of a program's commands once, though several guides may show it."""
    distinct = dict.fromkeys(tuple(words) for words in COMMANDS if words[0] == program)
    return [pytest.param(list(words), id=" ".join(words)) for words in distinct]


def continue_to_the_end(board, process):
    """Each program in turn: a rank can reach its first stop after the others have been released and have ended."""

    def has_ended():
        for row in board.state()["programs"]:
            board.program = row["id"]
            if board.state()["program"]["stop"]:
                board.command("continue")
        return process.has_ended()

    eventually(has_ended)
    return process.finish()


DROPOUT = PROGRAMS / "pytorch" / "snippet_model.py"
FORKING_TORCHRUN = PROGRAMS / "pytorch" / "forking_torchrun.py"
ATTACHING = [code for code in blocks("python") if not re.search(r"tbdbg\.(check|load)", code)]


def test_the_docs_check_block_raises(warm, script):
    (code,) = (each for each in blocks("python") if "tbdbg.check" in each)
    assert warm("torch", script(code)).finish() == "log\n"


def test_the_docs_snippet_reproduces_the_failing_loss_bit_for_bit(warm, script):
    printed = warm("torch", "tb-debugger", "check", "--save=stops", DROPOUT).finish(3).split()
    code = next(each for each in blocks("python") if "tbdbg.load" in each)
    script(DROPOUT.read_text(), name=DROPOUT.name)
    build = "import torch\nfrom snippet_model import loss_function, model, optimizer"
    assert warm("torch", script(build, code, "print(loss.item().hex())")).finish().split() == printed[3:]


@pytest.mark.parametrize("code", ATTACHING, ids=range(len(ATTACHING)))
def test_the_docs_python_runs(board, warm, script, code):
    process = warm("tensorflow", script(code.replace("localhost:6064", board.address)))
    continue_to_the_end(board, process)
    assert "Traceback" not in process.stderr
    assert "Beholder" in code or board.state()["programs"]


def test_the_tabs_snippets_attach_a_program(launch, board, warm, spawn, script):
    launch, attach, wrap = (snippet["code"] for snippet in board.state()["snippets"])
    script(TORCH, name="train.py")
    session = "import tensorflow.compat.v1 as tf\ntf.disable_v2_behavior()\nsession = tf.Session()"
    for start in (
        lambda: warm("torch", *shlex.split(launch)),
        lambda: warm("torch", script(attach, TORCH, name="attached.py")),
        lambda: warm("tensorflow", script(session, wrap, "session.run(tf.ones(1))", name="wrapped.py")),
    ):
        process = start()
        assert board.next_stop()["reason"] == "step_start"
        board.command("continue")
        process.finish()


def assert_serves(spawn, words, folder):
    """TensorFlow is hidden, since TensorBoard takes seconds to import it. `server/test_hosting.py` starts beside it."""
    (folder / "tensorflow.py").write_text("raise ImportError")
    env = {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}
    port = str(free_port())
    words = [port if word == "6064" else word for word in words]
    assert "TensorBoard" in spawn(BIN / words[0], *words[1:], "--port=0", env=env).wait_for("CTRL+C")


@pytest.mark.parametrize("words", commands("tensorboard"))
def test_the_docs_tensorboard_commands_start(spawn, tmp_path, words):
    assert_serves(spawn, words, tmp_path)


def test_the_tabs_command_starts(start_tensorboard, spawn, tmp_path):
    (snippet,) = start_tensorboard(debugger_port=None).state()["snippets"]
    assert_serves(spawn, shlex.split(snippet["code"]), tmp_path)


LAUNCHES = [each for each in commands("tb-debugger") if each.values[0][1] in ("run", "check")]


def test_the_docs_record_two_runs_and_compare_them(warm, script):
    script(TORCH, name="train.py")
    printed = [warm("torch", *words).finish() for words in COMMANDS if words[1] in ("record", "diff")]
    assert [each.splitlines()[:1] for each in printed] == [[], [], ["The runs are bit-identical."]] * 2


def test_the_readmes_overnight_job_opens_in_the_morning(warm, script):
    script(TORCH, name="train.py")
    night, morning = [words for words in COMMANDS if "stops" in words][:2]
    assert '"losses"' in warm("torch", *night, "bad=2").finish(3)
    assert "http://localhost:" in warm("torch", *morning).wait_for("Ctrl-C")


@pytest.mark.parametrize("words", LAUNCHES + commands("ssh") + commands("torchrun"))
def test_the_docs_launch_commands_train(board, warm, script, words):
    script(TORCH, name="train.py")
    words = [board.address if word == "localhost:6064" else word for word in words]
    if "run" in words and "--address" not in words:  # The default port has a test of its own.
        words.insert(words.index("run") + 1, f"--address={board.address}")
    if words[0] == "torchrun":
        script("import torch\ntorch.distributed.init_process_group('gloo')", TORCH, name="train.py")
        words = [BIN / word if word == "tb-debugger" else word for word in words]
        process = warm("torch", FORKING_TORCHRUN, f"--master-port={free_port()}", *words[1:])
    else:  # What ssh would run. The forwarded port has tests of its own.
        process = warm("torch", *words[words.index("tb-debugger") :])
    assert '"losses"' in continue_to_the_end(board, process)


LOGGED = "TB_DEBUGGER_LOG=-"


def test_the_contributors_first_command_finds_its_fault(warm):
    """`test_log.py` reads the log that it asks for."""
    (words,) = (words for words in COMMANDS if words[0] == LOGGED)
    *_, action, program, argument = words
    assert "NaN born in sqrt" in warm("torch", "tb-debugger", action, ROOT / program, argument).wait_for("born in")


def test_the_remaining_commands_are_those_that_build_and_test_the_project():
    programs = {words[0] for words in COMMANDS} - {"tensorboard", "tb-debugger", "ssh", "torchrun", LOGGED}
    assert programs <= {"make", "pip", "cd", "npm", "pytest", "python"}
    targets = re.findall(r"^(\w+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert all(words[1] in targets for words in COMMANDS if words[0] == "make")
    assert all((ROOT / words[1]).exists() for words in COMMANDS if words[0] in ("python", "pytest"))


def test_the_sample_report_has_the_fields_of_a_real_one(warm, tmp_path):
    warm("torch", "tb-debugger", "check", "--report=report.json", FLAVOURS["torch"].path, "bad=1").finish(3)
    real, (sample, _) = json.loads((tmp_path / "report.json").read_text()), map(json.loads, blocks("json"))
    assert (real.keys(), real["origin"].keys()) == (sample.keys(), sample["origin"].keys())
    assert real["inputs"][0].keys() == sample["inputs"][0].keys()


def test_the_sample_slices_and_expressions_have_values():
    slices, samples = (
        re.findall(r"^\| `(.*?)` \|", table, re.MULTILINE)
        for table in re.findall(
            r"\| (?:Slice|Expression) \|.*?\n\n", (ROOT / "docs/reference/expressions.md").read_text(), re.DOTALL
        )
    )
    tensor, names = np.ones((3, 3)), {"fc", "fc.weight", "fc.grad", "fc.weight.grad", "fc.input", "q", "k"}
    assert [slicing.apply(tensor, text).size for text in slices] == [3, 9, 2, 6]
    parsed = [expressions.parse(text, lambda name: name if name in names else None) for text in samples]
    assert [
        evaluation.evaluate(each, lambda *_: tensor, lambda _: OperandInfo("torch"), 0).size for each in parsed
    ] == [1, 1, 1, 3, 9, 1, 1, 1]
