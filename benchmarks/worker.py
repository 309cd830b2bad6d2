"""One variant's live process. It runs as many steps as each line of input asks, and prints their time.

Usage: worker.py FRAMEWORK MODEL VARIANT ADDRESS
"""

import resource
import sys
import time
import types

import models

ATTACHED = ("idle", "nan", "spike", "trace_ops", "live", "health", "line", "line_in_loop")
UNATTENDED = ("check", "overnight")


class Turns:
    """`clock` stands still between turns, or Live and Health would find a sample due at the start of each."""

    waits_at_each_step = False  # JAX runs ahead of its device unless the program reads a result, as a check must.

    def __init__(self):
        self._left, self._started, self._waited, self._waiting_since = 1, time.perf_counter(), 0.0, None

    def clock(self):
        return (self._waiting_since or time.monotonic()) - self._waited

    def peak_kilobytes(self):
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def after_step(self, catch_up=lambda: None):
        self._left -= 1
        if self.waits_at_each_step:
            catch_up()
        if not self._left:
            catch_up()
            kilobytes = self.peak_kilobytes()
            seconds, self._waiting_since = time.perf_counter() - self._started, time.monotonic()
            print("took", seconds, kilobytes, flush=True)
            self._left = int(input())
            self._waited, self._waiting_since = self._waited + time.monotonic() - self._waiting_since, None
            self._started = time.perf_counter()


class CudaTurns(Turns):
    """A turn ends when the device has caught up, and the memory is the device's."""

    def peak_kilobytes(self):
        cuda = sys.modules["torch"].cuda
        cuda.synchronize()
        return cuda.max_memory_allocated() // 1024


def main(framework, model, variant, address):
    turns = CudaTurns() if framework == "cuda" else Turns()
    turns.waits_at_each_step = framework == "jax"
    if framework == "session":
        return models.train_session(address, turns.after_step)
    if variant in ATTACHED + UNATTENDED:
        from tb_debugger_plugin.agent import live
        from tb_debugger_plugin.agent.health import sampler, schedule

        sampler.time = schedule.time = live.time = types.SimpleNamespace(monotonic=turns.clock)
    if variant in ATTACHED:
        import tb_debugger_plugin as tbdbg

        sys.argv[0] = variant
        break_on = {"nan": "nonfinite", "trace_ops": "nonfinite", "spike": "spike"}.get(variant)
        tbdbg.attach(address, wait=False, break_on=break_on, trace_ops=variant == "trace_ops")
    elif variant in UNATTENDED:
        from tb_debugger_plugin.agent.faults.options import options_from
        from tb_debugger_plugin.launch.attachment import Attachment

        choices = ("nonfinite", "exit", None) if variant == "check" else ("nonfinite,exception", "skip", "stops")
        Attachment(options_from(*choices, False), has_server=False).start()
    elif variant == "detect_anomaly":
        import torch

        torch.autograd.set_detect_anomaly(True)
    elif variant == "jax_debug_nans":
        import jax

        jax.config.update("jax_debug_nans", True)
    elif variant in ("check_numerics", "debugger_v2"):
        import tensorflow as tf

        if variant == "check_numerics":
            tf.debugging.enable_check_numerics()
        else:
            tf.debugging.experimental.enable_dump_debug_info("dump", "FULL_HEALTH")
    if framework == "cuda":
        return models.train_torch(model, turns.after_step, "cuda")
    return getattr(models, f"train_{framework.removesuffix('_ahead')}")(model, turns.after_step)


if __name__ == "__main__":
    main(*sys.argv[1:])
