"""Runs a program and, at the update of its step 2, that step's pass again: on its rows reversed, and on row 0 alone.

Run it as `tb-debugger check rerun_pass.py PROGRAM`. It prints each loss and the output of the layer `hidden`.
"""

import json
import runpy
import sys
from pathlib import Path

from tb_debugger_plugin.launch.attachment import Attachment

session = Attachment.current.session
check = session.faults._check_for_spike


def rerun_and_check(adapter, update):
    if session.moment.step == 2:
        recorded = adapter.latest_pass()
        rows = recorded.rows(recorded.size)
        outcomes = [recorded.run([each[order] for each in rows], outputs=True) for order in ([3, 2, 1, 0], [0] * 4)]
        print(json.dumps([[each.loss, each.outputs["hidden"].numpy().tolist()] for each in outcomes]))
    return check(adapter, update)


session.faults._check_for_spike = rerun_and_check
sys.argv = sys.argv[1:]
sys.path.append(str(Path(sys.argv[0]).parent))
runpy.run_path(sys.argv[0], run_name="__main__")
