"""Two ranks of `tb-debugger` under torchrun."""

from .harness import BIN, PROGRAMS, free_port


def torchrun(warm, *command, forks=True, interpreter="torch"):
    """Start the ranks, with this command of `tb-debugger`'s. Unless it `forks` them, each has PyTorch to import.

    A command that begins with `python` runs without the debugger.
    """
    place = "--nnodes=1", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    main = "from torch.distributed.run import main; main()"
    launcher = [PROGRAMS / "pytorch" / "forking_torchrun.py"] if forks else ["python", "-c", main]
    program = [] if command[0] == "python" else [BIN / "tb-debugger"]
    return warm(interpreter, *launcher, *place, "--no-python", *program, *command)
