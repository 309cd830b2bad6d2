"""What `doctor`'s two rounds of experiments cost on a healthy model, in forward passes and in peak memory."""

import argparse
import os
import resource
import subprocess
import sys
import time
import timeit

import models

from tb_debugger_plugin.agent.experiments.examination import examine
from tb_debugger_plugin.agent.faults.options import options_from
from tb_debugger_plugin.launch.attachment import Attachment

CASES = [(framework, model) for framework in ("torch", "keras", "jax") for model in ("mlp", "convnet", "transformer")]
CASES += [("torch", "deep"), ("torch", "gpt2")]
ROUNDS = (3, 5)


def measure(framework, model):
    attachment = Attachment(options_from("nonfinite", "exit", None, False), has_server=False)
    forward_seconds, peaks, rounds = [], [], []

    def time_and_attach(forward):
        forward_seconds.extend(timeit.repeat(forward, number=1, repeat=6))
        attachment.session.faults.on_healthy.append(update_passed)
        attachment.start()

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def update_passed(adapter, _):
        peaks.append(peak())
        if len(peaks) in ROUNDS:
            started = time.perf_counter()
            outcomes = [each.outcome for each in examine(attachment.session.program, adapter, id)]
            rounds.append(time.perf_counter() - started)
            assert "passed" in outcomes and "found" not in outcomes, outcomes
        if len(rounds) == len(ROUNDS):
            forward, memory = min(forward_seconds), peak() / peaks[ROUNDS[0] - 1]
            cost = f"{sum(rounds):.2f} s, or {sum(rounds) / forward:,.0f} passes of {forward * 1000:.3g} ms"
            print(
                f"{framework} {model}: {cost}; second round {rounds[1] / forward:,.0f}; memory {memory:.2f}", flush=True
            )
            os._exit(0)

    getattr(models, f"train_{framework}")(model, lambda *_: None, on_ready=time_and_attach)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="*", help="a framework and a model; default: all, each in a process of its own")
    if case := parser.parse_args().case:
        measure(*case)
    for each in CASES:
        subprocess.run([sys.executable, __file__, *each], check=True)
