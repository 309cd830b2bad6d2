"""Many cases of a program about the digits, run one after another to pay once for starting and for imports.

    python many_cases.py [--check OPTIONS_AS_JSON] PROGRAM.py "CASE [ARGUMENTS]"...

Each case prints "result" and a line of JSON: its report, if it had a fault, and what it noted.

A saved stop copies the variables of all the program's frames, so those here are kept small.
"""

import argparse
import contextlib
import gc
import importlib
import json
from pathlib import Path

from cases import literal
from digits import noted

import tb_debugger_plugin as tbdbg


def command_line():
    parser = argparse.ArgumentParser()
    parser.add_argument("--check", type=json.loads, help="run each case in a `tbdbg.check` with these options")
    parser.add_argument("program", type=lambda path: importlib.import_module(Path(path).stem))
    parser.add_argument("cases", nargs="+")
    return parser.parse_args()


def run(program, case, check):
    name, *arguments = case.split()
    stops = Path.cwd() / "_".join([name, *arguments, "stops"])
    report = None
    noted.clear()
    try:
        with contextlib.nullcontext() if check is None else tbdbg.check(save=stops, **check):
            getattr(program, name)(*map(literal, arguments))
    except tbdbg.Fault as fault:
        report = fault.report
    return json.dumps({"case": case, "report": report, "noted": noted})


options = command_line()
gc.freeze()  # Each check looks through all objects for optimizers.
# Attaching is slower once anything has been compiled, so those cases go last.
options.cases.sort(key=lambda case: "compiled" in case.lower())
for case in options.cases:
    print("result", run(options.program, case, options.check), flush=True)
