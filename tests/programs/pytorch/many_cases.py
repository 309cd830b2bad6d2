"""Many cases of a program about the digits, run one after another to pay once for starting and for imports.

    python many_cases.py [--check OPTIONS_AS_JSON] PROGRAM.py "CASE [ARGUMENTS]"...

The last line of output is JSON: each case's report, if it had a fault, and what it noted.
"""

import argparse
import contextlib
import copy
import gc
import importlib
import json
from pathlib import Path

from cases import literal
from digits import noted

import tb_debugger_plugin as tbdbg

parser = argparse.ArgumentParser()
parser.add_argument("--check", type=json.loads, help="run each case in a `tbdbg.check` with these options")
parser.add_argument("program")
parser.add_argument("cases", nargs="+")
options = parser.parse_args()

functions = vars(importlib.import_module(Path(options.program).stem))
gc.freeze()  # Each check looks through all objects for optimizers.
results = {}
# Attaching is slower once anything has been compiled, so those cases go last.
for case in sorted(options.cases, key=lambda each: "compiled" in each.lower()):
    name, *arguments = case.split()
    stops = Path.cwd() / "_".join([name, *arguments, "stops"])
    report = None
    noted.clear()
    try:
        with contextlib.nullcontext() if options.check is None else tbdbg.check(save=stops, **options.check):
            functions[name](*map(literal, arguments))
    except tbdbg.Fault as fault:
        report = fault.report
    results[case] = {"report": report, "noted": copy.deepcopy(noted)}
print(json.dumps(results))
