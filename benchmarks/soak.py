"""100,000 steps with watches, a log point and Live on. The server must keep to its budget, the program stay flat."""

import sys
from pathlib import Path

from turns import Worker, live_viewer, tensorboard

BUDGET_MB, ALLOWANCE_MB, STEPS = 256, 200, 100_000


def megabytes(process, field):
    status = Path(f"/proc/{process.popen.pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) / 1024


if __name__ == "__main__":
    with tensorboard(f"--debugger_memory_mb={BUDGET_MB}") as board:
        worker = Worker(board.logdir, "torch", "mlp", "live", board.address, env={})
        worker.read()
        board.wait(lambda state: state["program"] and "loss" in board.tensors())
        board.break_at("loss", "0", action="watch")
        board.break_at("loss", action="log", message="loss - prev(loss)")
        board.post("edit_watches", watches=["`0`.std()"])
        live = live_viewer(board, "live")
        worker.viewer = lambda: (live(), board.get("tab/watches"))
        program = []
        for tenth in range(1, 11):
            for _ in range(10):
                worker.turn(STEPS // 100)
            program.append(megabytes(worker.process, "VmRSS"))
            server = megabytes(board.process, "VmRSS")
            print(f"{tenth * STEPS // 10} steps: server {server:.0f} MB  program {program[-1]:.0f} MB", flush=True)
        peak, dropped = megabytes(board.process, "VmHWM"), board.state()["dropped_values"]
        worker.process.kill()
    print(f"server peak {peak:.0f} MB with a budget of {BUDGET_MB} MB, {dropped} values dropped")
    print(f"the program grew by {program[-1] - program[0]:.0f} MB")
    sys.exit(peak > BUDGET_MB + ALLOWANCE_MB or program[-1] > program[0] * 1.05)
