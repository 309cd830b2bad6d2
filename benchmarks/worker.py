"""One variant's live process. It runs as many steps as each line of input asks, and prints their time.

Usage: worker.py FRAMEWORK MODEL VARIANT ADDRESS
"""

import resource
import sys
import time
import types

import models


class Turns:
    """`clock` stands still between turns, or Live and Health would find a sample due at the start of each."""

    def __init__(self):
        self._left, self._started, self._waited, self._waiting_since = 1, time.perf_counter(), 0.0, None

    def clock(self):
        return (self._waiting_since or time.monotonic()) - self._waited

    def after_step(self):
        self._left -= 1
        if not self._left:
            seconds, self._waiting_since = time.perf_counter() - self._started, time.monotonic()
            print("took", seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, flush=True)
            self._left = int(input())
            self._waited, self._waiting_since = self._waited + time.monotonic() - self._waiting_since, None
            self._started = time.perf_counter()


def main(framework, model, variant, address):
    turns = Turns()
    if framework == "session":
        return models.train_session(address, turns.after_step)
    if variant in ("idle", "nan", "trace_ops", "live", "health"):
        import tb_debugger_plugin as tbdbg
        from tb_debugger_plugin.agent import health, live

        health.time = live.time = types.SimpleNamespace(monotonic=turns.clock)
        sys.argv[0] = variant
        break_on = "nonfinite" if variant in ("nan", "trace_ops") else None
        tbdbg.attach(address, wait=False, break_on=break_on, trace_ops=variant == "trace_ops")
    elif variant == "check":
        from tb_debugger_plugin.launch.attachment import Attachment

        Attachment(until_nan=True, on_fault=print).start()
    elif variant == "detect_anomaly":
        import torch

        torch.autograd.set_detect_anomaly(True)
    elif variant in ("check_numerics", "debugger_v2"):
        import tensorflow as tf

        if variant == "check_numerics":
            tf.debugging.enable_check_numerics()
        else:
            tf.debugging.experimental.enable_dump_debug_info("dump", "FULL_HEALTH")
    return {"torch": models.train_torch, "keras": models.train_keras}[framework](model, turns.after_step)


if __name__ == "__main__":
    main(*sys.argv[1:])
