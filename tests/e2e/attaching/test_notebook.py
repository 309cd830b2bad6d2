"""A real Jupyter kernel, driven as a notebook drives it."""

import os
import sys

import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec
from support.harness import ENVIRONMENT, PATIENCE, PROGRAMS, free_port

MODEL = (PROGRAMS / "pytorch" / "notebook_cell.py").read_text()
SQRT_LINE = MODEL[: MODEL.index("x.sqrt()")].count("\n") + 1


class Kernel:
    def __init__(self, folder):
        self.manager = KernelManager(transport="ipc", connection_file=str(folder / "kernel.json"))
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self.manager._kernel_spec = KernelSpec(argv=command)
        env = {**os.environ, **ENVIRONMENT, "JPY_SESSION_NAME": str(folder / "my digits.ipynb")}
        self.manager.start_kernel(cwd=folder, env=env | {"IPYTHONDIR": str(folder / "ipython")})
        self.client = self.manager.blocking_client()
        self.client.start_channels()
        self.client.wait_for_ready(PATIENCE)
        self.output, self._cell = "", None

    def start(self, source):
        self.output, self._cell = "", self.client.execute(source, stop_on_error=False)

    def read(self, until=None):
        """Gives the running cell's output, once that holds the text or the cell is over."""
        while not (until and until in self.output):
            message = self.client.get_iopub_msg(timeout=PATIENCE)
            content = message["content"] if message["parent_header"].get("msg_id") == self._cell else {}
            if content.get("execution_state") == "idle":
                break
            self.output += content.get("text", "") + (
                "{ename}: {evalue}".format(**content) if "ename" in content else ""
            )
        assert "debugger failed" not in self.output and "Error in callback" not in self.output
        return self.output

    def run(self, source):
        self.start(source)
        return self.read()


@pytest.fixture
def kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("nb"))
    yield kernel
    kernel.client.stop_channels()
    kernel.manager.shutdown_kernel(now=True)


def test_a_notebook_from_check_to_a_paused_cell_and_an_exception(kernel, board):
    kernel.run(MODEL)
    for _ in range(2):
        text = kernel.run("with tbdbg.check():\n    train(good, good, bad)")
        assert (
            f"Fault: NaN born in sqrt (forward) at step 2\n  Cell In[1], line {SQRT_LINE}\n    return super()" in text
        )
    assert kernel.run("with tbdbg.check():\n    train(good)") == ""

    assert "attached" in kernel.run(f"tbdbg.attach({board.address!r}, break_on='nonfinite');")
    for number in (6, 7):  # The same cell has a new number each time that it is run.
        kernel.start("train(good)")
        stop = board.next_stop()
        assert "paused at step" in kernel.read(until="Debugger tab")
        assert [frame["file"] for frame in stop["stack"] if not frame["library"]] == [
            f"Cell In[{number}]",
            "Cell In[1]",
        ]
        assert board.source_line(stop["stack"]).strip() == "model(x).sum().backward()"
        board.command("step" if number == 6 else "continue")
        kernel.read()
    (program,) = board.state()["programs"]
    assert (program["name"], program["arguments"]) == ("my digits.ipynb", [])

    kernel.start("train(good, bad)")
    assert board.next_stop()["origin"]["chain"][0]["file"] == "Cell In[1]"
    assert f"(Cell In[1]:{SQRT_LINE}): NaN born in sqrt" in kernel.read(until="Debugger tab")
    kernel.manager.interrupt_kernel()
    assert "KeyboardInterrupt" in kernel.read()
    assert kernel.run("print(bool(model.weight.isfinite().all()))") == "True\n"
    assert kernel.run("typo").startswith("NameError")

    kernel.run(f"tbdbg.attach({board.address!r}, wait=False, break_on='exception');")
    board.wait(lambda state: len(state["programs"]) > 1 or state["program"]["id"] != program["id"])
    kernel.start("train(good, torch.ones(3, 5))")
    origin = board.next_stop()["origin"]
    assert (origin["chain"][0]["op"], origin["chain"][0]["line"]) == ("RuntimeError", SQRT_LINE)
    assert board.value("origin.input0").shape == (3, 5)
    board.command("continue")
    assert "3x5 and 2x1" in kernel.read()
    assert kernel.run("train(good); print('again')") == "again\n"


def test_exit_ends_only_the_cell_and_each_cell_gets_its_report(kernel):
    kernel.run(MODEL)
    kernel.run(f"tbdbg.attach('localhost:{free_port()}', wait=False, on_fault='exit');")
    for _ in range(2):
        text = kernel.run("train(good, bad); print('trained on')")
        assert "NaN born in sqrt" in text and "trained on" not in text


def test_a_line_of_an_earlier_cell_stops_and_is_stepped_from(kernel, board):
    kernel.run(MODEL)
    kernel.run(f"tbdbg.attach({board.address!r});")
    kernel.start("train(good, 4 * good)\nprint('done')")
    board.next_stop()
    board.break_on_line("Cell In[1]", "return super()", condition="x.max() > 1")
    assert board.go("continue")["step"] == 1
    assert board.line_at(board.go("step_over")) == "optimizer.step()"
    assert board.watch("batches[1].sum()") == "24"
    assert board.line_at(board.go("step_out")) == "print('done')"
    board.command("continue")
    assert "done" in kernel.read()
