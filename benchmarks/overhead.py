"""Step time over the plain loop's, for each mode and beside the peers."""

import argparse
import statistics

from turns import STEADY, Worker, live_viewer, take_turns, tensorboard

OURS = ["plain", "control", "idle", "nan", "spike", "check", "overnight", "live", "health"]
PEERS = {
    "keras": ["check_numerics", "debugger_v2"],
    "torch": ["trace_ops", "detect_anomaly"],
    "jax": ["jax_debug_nans"],
}
PEERS["jax_ahead"] = PEERS["jax"]  # This loop never reads its loss, so it runs ahead of the device.
# Each has a breakpoint that is never reached: in a function that every layer's call runs, and in the running loop.
LINES = {"line": ("torch/nn/modules/module.py", "return inner()"), "line_in_loop": ("models.py", "torch.autocast(")}
MODELS = {
    "keras": ["mlp", "convnet", "transformer"],
    "jax": ["mlp", "convnet", "transformer"],
    "jax_ahead": ["mlp"],
    "torch": ["mlp", "convnet", "transformer", "deep", "deep_compiled"],
}
SAMPLING = ("nan", "spike", "check", "overnight", "health")
SHORT_STEPS = ("mlp", "deep", "deep_compiled")


def start(board, framework, model, variants, env=STEADY):
    workers = {name: Worker(board.logdir, framework, model, name, board.address, env=env) for name in variants}
    for worker in workers.values():
        worker.read()
        worker.turn(1)
    if "live" in workers:
        board.wait(lambda _: any(row["shape"] for row in board.get("tab/tensors", program="live")["rows"]))
        workers["live"].viewer = live_viewer(board, "live")
    if "health" in workers:
        workers["health"].period = 1.0
        workers["health"].viewer = lambda: board.get("tab/health", program="health")
    for name in LINES.keys() & workers.keys():
        board.program, (file, text) = name, LINES[name]
        board.break_on_line(board.get("tab/files", text=file)["paths"][0], text)
    return workers


def ratio(name, times):
    """Health samples seldom, so a median over turns would miss its cost: it gets the ratio of the totals."""
    if name in SAMPLING:
        return sum(times[name]) / sum(times["plain"])
    return statistics.median(own / plain for own, plain in zip(times[name], times["plain"], strict=True))


def measure(framework, model, variants, rounds, seconds):
    with tensorboard() as board:
        workers = start(board, framework, model, variants)
        try:
            times = take_turns(workers, rounds, seconds)
            assert not any("debugger failed" in worker.process.stderr for worker in workers.values())
        finally:
            for worker in workers.values():
                worker.process.kill()
    ratios = "  ".join(f"{name} {ratio(name, times):.2f}" for name in variants[1:])
    print(f"{framework} {model}: plain {statistics.median(times['plain']) * 1000:.1f} ms  {ratios}", flush=True)
    peaks = "  ".join(
        f"{name} {workers[name].peak_megabytes / workers['plain'].peak_megabytes:.2f}" for name in variants[1:]
    )
    print(f"{framework} {model}: peak memory {workers['plain'].peak_megabytes:.0f} MB  {peaks}", flush=True)


def measure_gpt2(rounds, variants):
    """Each mode beside one plain process, since they do not all fit in memory at once. glibc keeps its defaults."""
    with tensorboard() as board:
        plain = start(board, "torch", "gpt2", ["plain"], env={})
        for name in variants:
            workers = plain | start(board, "torch", "gpt2", [name], env={})
            times = {each: [] for each in workers}
            workers[name].turn(1)
            first = workers[name].turn(3) / 3 if name == "health" else 0  # Health's first steps are all sampled.
            for _ in range(rounds):
                for each, worker in workers.items():
                    times[each].append(worker.turn(1))
            memory = workers[name].peak_megabytes / workers["plain"].peak_megabytes
            print(f"gpt2 {name}: time {ratio(name, times):.2f}  peak memory {memory:.2f}", flush=True)
            if first:
                print(f"gpt2 health, a sampled step: time {first / statistics.median(times['plain']):.2f}")
            workers[name].process.kill()
        print(f"gpt2 plain: {statistics.median(times['plain']):.2f} s  {plain['plain'].peak_megabytes:.0f} MB")
        plain["plain"].process.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frameworks", nargs="+", default=list(PEERS))
    parser.add_argument("--models", nargs="+", default=[*MODELS["torch"], "gpt2"])
    parser.add_argument("--variants", nargs="+", help="beside plain; default: all")
    parser.add_argument("--rounds", type=int, default=41)
    options = parser.parse_args()
    for framework in options.frameworks:
        for model in (each for each in options.models if each in MODELS[framework]):
            variants = ["plain", *options.variants] if options.variants else OURS + PEERS[framework]
            variants += LINES if framework == "torch" and model != "deep_compiled" and not options.variants else ()
            variants = [each for each in variants if model not in SHORT_STEPS or each not in ("live", "health")]
            # Short turns cancel the machine's drift best. Each of the larger models' must hold several Live frames.
            rounds, seconds = (5 * options.rounds, 0.05) if model in SHORT_STEPS else (options.rounds, 0.35)
            measure(framework, model, variants, rounds, seconds)
    if "gpt2" in options.models and "torch" in options.frameworks:
        measure_gpt2(max(3, options.rounds // 5), options.variants or [*OURS[1:], *PEERS["torch"]])
