"""Tables of small PyTorch cases, run one after another in one process by `programs/pytorch/many_cases.py`."""

import json
import re

from .harness import PROGRAMS


def run_cases(warm, path, cases, *, check=None, interpreter="torch-compiled", command=(), status=0):
    """Return each case's "report" and what it "noted", with the "stderr" of them all.

    A case is a function's name and its arguments, parted by spaces. With `check`, each runs in a `tbdbg.check` of its
    own that has these options.
    """
    options = [] if check is None else ["--check", json.dumps(check)]
    process = warm(interpreter, *command, PROGRAMS / "pytorch" / "many_cases.py", *options, path, *cases)
    lines = re.findall(r"^result (.*)", process.finish(status), re.MULTILINE)
    results = {each["case"]: each for each in map(json.loads, lines)}
    return {case: results[case] | {"stderr": process.stderr} for case in cases}
