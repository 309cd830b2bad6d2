"""Tables of small PyTorch cases, run one after another in one process by `programs/pytorch/many_cases.py`."""

import json

from .harness import PROGRAMS


def run_cases(warm, path, cases, *, check=None, interpreter="torch", command=(), status=0):
    """Return each case's "report" and what it "noted", with the "stderr" of them all.

    A case is a function's name and its arguments, parted by spaces. With `check`, each runs in a `tbdbg.check` of its
    own that has these options.
    """
    options = [] if check is None else ["--check", json.dumps(check)]
    process = warm(interpreter, *command, PROGRAMS / "pytorch" / "many_cases.py", *options, path, *cases)
    results = json.loads(process.finish(status).splitlines()[-1])
    return {case: results[case] | {"stderr": process.stderr} for case in cases}
