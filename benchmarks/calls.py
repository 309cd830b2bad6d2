"""The Python calls that the debugger makes in one step under `check`. Unlike a time, the count has no noise."""

import argparse
import os
import sys
from collections import Counter

import models

import tb_debugger_plugin
from tb_debugger_plugin.agent.faults.options import options_from
from tb_debugger_plugin.launch.attachment import Attachment

PACKAGE = os.path.dirname(tb_debugger_plugin.__file__) + os.sep
WARM_UP, COUNTED = 40, 15


def main(framework, model, is_listed):
    steps = []

    def count(frame, event, _):
        if event == "call" and (code := frame.f_code).co_filename.startswith(PACKAGE):
            steps[-1][f"{code.co_filename.removeprefix(PACKAGE)}:{code.co_name}"] += 1

    def after_step(*_):
        steps.append(Counter())
        sys.setprofile(count if WARM_UP <= len(steps) < WARM_UP + COUNTED else None)
        if len(steps) == WARM_UP + COUNTED:
            usual = sorted(steps[WARM_UP - 1 : -1], key=Counter.total)[COUNTED // 2]  # Health samples the odd step.
            for name, calls in usual.items() if is_listed else ():
                print(f"{calls:5} {name}")
            print(f"{framework} {model}: {usual.total()} calls", flush=True)
            os._exit(0)

    Attachment(options_from("nonfinite", "exit", None, False), has_server=False).start()
    getattr(models, f"train_{framework}")(model, after_step)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=["torch", "keras", "jax"])
    parser.add_argument("model")
    parser.add_argument("--list", action="store_true", help="list the functions, in the order of their first calls")
    options = parser.parse_args()
    main(options.framework, options.model, options.list)
