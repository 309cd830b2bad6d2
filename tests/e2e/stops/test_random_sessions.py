"""Random commands, breakpoints and watches drive ordinary jobs, and every stop is compared with the job's own record.

Set JOB_SEEDS to try more seeds than CI does.
"""

import os
import random
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from support.harness import PROGRAMS


@dataclass(frozen=True)
class Job:
    framework: str
    path: Path
    weight: str = "hidden/kernel"
    is_fit: bool = False  # It has one optimizer, which is handed every batch's gradients and adds them up itself.
    is_compiled: bool = False


JOBS = {
    "torch": Job("torch", PROGRAMS / "pytorch" / "ordinary_job.py", "hidden.weight"),
    "keras-fit": Job("tensorflow", PROGRAMS / "keras" / "ordinary_fit.py", is_fit=True),
    "keras-torch": Job("keras-torch", PROGRAMS / "keras" / "ordinary_fit.py", is_fit=True),
    "tf-eager": Job("tensorflow", PROGRAMS / "keras" / "ordinary_tape.py"),
    "tf-function": Job("tensorflow", PROGRAMS / "keras" / "ordinary_tape.py", is_compiled=True),
}
SEEDS = range(int(os.getenv("JOB_SEEDS", "4")))
BEFORE, AFTER = "optimizer.before_step", "optimizer.after_step"
# Each job has a line that ends in each of these comments.
LINES = "# before training", "# after training", "# before evaluation", "# after evaluation", "# after validation"
CONDITIONS = {
    "": lambda place: True,
    "step % 2 == 1": lambda place: place.moment[0] % 2 == 1,
    "input.sum() > 0": lambda place: np.sum(place.values["input"]) > 0,
    "input[0, 0] < 0.5": lambda place: place.values["input"][0][0] < 0.5,
}


@dataclass
class Place:
    """The program can stop here. `computed` names what its batch has computed so far."""

    name: str
    moment: tuple
    values: dict
    frames: list
    computed: tuple
    next_step: int


def places_of(record, job, options):
    places, seen = [], set()
    for batch in record:
        moment = step, evaluation, part = tuple(batch["moment"])
        if evaluation is not None:
            names = ["batch.start", "input", "hidden", *["labels", "loss"] * job.is_fit]
        else:
            names = [*([] if part else ["step.start", "weight"]), "input", "hidden", "labels", "loss"]
            if part == options["parts"] - 1:
                names += [BEFORE, AFTER] * options["optimizers"]
            elif job.is_fit:
                names += [BEFORE]
        kind, upcoming = ("training", step + 1) if evaluation is None else ("evaluation", step)
        # Until a place has called a model, nothing shows that it evaluates.
        known = moment if (site := (kind, *batch["frames"])) in seen else (step, None, part)
        seen.add(site)
        values, frames = batch["values"], batch["frames"]
        places.append(Place(f"# before {kind}", known, values, frames, (), step + bool(part)))
        for count, name in enumerate(names, 1):
            places.append(Place(name, moment, values, frames, tuple(names[:count]), upcoming))
        places.append(Place(f"# after {kind}", moment, values, frames[:-1], tuple(names), upcoming))
        if evaluation == 2:
            places.append(Place("# after validation", (step, None, 0), values, frames[:-1], (), step))
    return places


class Oracle:
    """It works out from the record alone where each command must stop, and what the log points must print."""

    def __init__(self, places):
        self.places, self.at = places, 1
        self.points, self.hits, self.log = [], Counter(), []

    def run(self, action, steps=None, tensor=None):
        place = self.places[self.at]
        target = place.moment[0] + steps if steps else place.next_step
        while (at := self.at + 1) < len(self.places):
            self.at, place = at, self.places[at]
            is_hit = self._meet(place)
            if {
                "continue": is_hit,
                "step": is_hit or place.name.endswith(".start"),
                "to_tensor": place.name == tensor,
            }.get(action, place.name == "step.start" and place.moment[0] >= target):
                return place
        return None

    def _meet(self, place):
        is_hit = False
        for point in self.points:
            name, action, condition, from_hit = point
            if name == place.name and CONDITIONS[condition](place):
                self.hits[point] += 1
                is_hit |= action == "break" and self.hits[point] >= from_hit
                if action == "log" and self.hits[point] >= from_hit:
                    value = place.moment[0] if name in LINES else np.sum(place.values["input"])
                    self.log.append((place.moment, value))
        return is_hit


def assert_close(actual, wanted):
    np.testing.assert_allclose(actual, wanted, rtol=2e-3, atol=1e-4)


def moment_of(label):
    step, batch, part = re.fullmatch(r"step (\d+)(?:, evaluation batch (\d+)|, pass (\d+))?", label).groups()
    return int(step), batch and int(batch), int(part or 0)


def check_place(board, stop, place, job, resumed, lines):
    has_tensor = not (place.name.endswith(".start") or place.name in LINES)
    tensor = None if not has_tensor else job.weight if place.name == "weight" else place.name
    assert (stop["tensor"], (stop["step"], stop["batch"], stop["part"])) == (tensor, place.moment)
    assert stop["program_step"] == (place.moment[0] + resumed if resumed else None)
    program = board.state()["program"]
    assert all(program[field] == stop[field] for field in ("step", "batch", "part", "program_step"))
    frames = [each["line"] for each in stop["stack"] if each["file"] == str(job.path)]
    assert frames[: len(place.frames)] == place.frames
    comment = {"input": "# input", "loss": "# loss", BEFORE: "# update", AFTER: "# update"}.get(place.name)
    if place.name in LINES or (comment and not job.is_fit):
        assert lines[frames[-1] - 1].endswith(comment or place.name)


def check_values(board, place, record, job):
    """What the batch has computed is the batch's own. Anything else that is shown says which batch it is from."""
    by_moment = {tuple(batch["moment"]): batch["values"] for batch in record}
    readings = board.get("tab/readings")["by_name"]
    watches = {each["expression"]: each for each in board.get("tab/watches")["results"]}
    for name in ("input", "hidden", "labels", "loss"):
        latest = readings.get(name, {}).get("latest")
        is_current = latest is not None and not latest["is_older"]
        assert is_current == (name in place.computed) or (place.name in LINES and not is_current), name
        if latest is None:
            continue
        wanted = by_moment[moment_of(latest["when"])][name]
        assert moment_of(latest["when"]) == place.moment or latest["is_older"]
        assert_close(board.value(name), wanted)
        classic = board.get("tensor_data", watch_key=f"{name}:0:DebugIdentity")
        assert_close(classic["tensor_data"][0], wanted)
        remark = f"{name} is from {latest['when']}" if latest["is_older"] else ""
        assert classic.get("older", "") == remark
        if watch := watches.get(f"{name}.sum()"):
            assert_close(float(watch["result"]), np.sum(wanted))
            assert watch["older"] == remark
    if AFTER not in place.computed and place.name != BEFORE:
        weight = board.value(job.weight)
        assert_close(weight.T if job.weight == "hidden.weight" else weight, place.values["weight"])
    assert not [name for name in board.tensors() if "@" in name]


def edit_breakpoints(board, oracle, rng, job, lines):
    def as_json(point):
        name, action, condition, from_hit = point
        fields = {"action": action, "condition": condition, "from_hit": from_hit}
        if name in LINES:
            number = next(number for number, text in enumerate(lines, 1) if text.endswith(name))
            return {"file": str(job.path), "line": number, "message": "step" * (action == "log"), **fields}
        return {
            "tensor": job.weight if name == "weight" else name,
            "message": "input.sum()" * (action == "log"),
            **fields,
        }

    if oracle.points and rng.random() < 0.4:
        point = oracle.points.pop(rng.randrange(len(oracle.points)))
        hits, edited = oracle.hits.pop(point, 0), (*point[:3], rng.choice([2, 5]))
        added = [edited] * (rng.random() < 0.4 and edited != point and edited not in oracle.points)
        oracle.points += added
        oracle.hits.update(dict.fromkeys(added, hits))
        board.post("edit_breakpoints", remove=[as_json(point)], add=list(map(as_json, added)))
    if rng.random() < 0.6:
        name = rng.choice(["input", "hidden", "hidden", "loss", BEFORE, AFTER, "weight", *LINES])
        # A condition on the input needs the input to have been computed since the condition was set.
        reads_input = name not in ("weight", *LINES) and "input" not in oracle.places[oracle.at].computed
        action = rng.choice(["break", "break", "log"] if reads_input or name in LINES else ["break"])
        point = name, action, rng.choice(list(CONDITIONS)[: 4 if reads_input else 2]), rng.choice([0, 0, 3])
        if point not in oracle.points:
            oracle.points.append(point)
            board.post("edit_breakpoints", add=[as_json(point)])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", JOBS)
def test_every_stop_name_stack_and_value_is_the_programs_own(board, warm, name, seed):
    job, rng = JOBS[name], random.Random(f"{name} {seed}")
    options = {
        "seed": seed,
        "parts": 1 + seed % 2,
        "optimizers": 1 if job.is_fit else 1 + seed // 2 % 2,
        "resumed": 100 * (seed % 3 == 1),
        "sloppy": int(seed % 4 == 3),
        "compiled": int(job.is_compiled),
    }
    path, arguments = job.path, [f"{key}={value}" for key, value in options.items()]
    plain = warm(job.framework, path, *arguments)
    program = warm(job.framework, "tb-debugger", "run", "--address", board.address, path, *arguments)
    record, lines = plain.result(), path.read_text().splitlines()
    oracle = Oracle(places_of(record, job, options))
    place = oracle.places[oracle.at]
    while place:
        check_place(board, board.next_stop(), place, job, options["resumed"], lines)
        if rng.random() < 0.3:
            board.post("edit_watches", watches=[f"{each}.sum()" for each in rng.sample(["input", "hidden", "loss"], 2)])
        check_values(board, place, record, job)
        edit_breakpoints(board, oracle, rng, job, lines)
        can_continue = any(point[1] == "break" for point in oracle.points)
        action = rng.choice(["step"] * 4 + ["continue"] * 6 * can_continue + ["to_tensor"] * 2 + ["next_step", "steps"])
        steps, tensor = rng.choice([1, 2]), rng.choice(["input", "hidden", "loss"])
        board.command(action, **{"steps": {"steps": steps}, "to_tensor": {"tensors": [tensor]}}.get(action, {}))
        place = oracle.run(action, steps if action == "steps" else None, tensor)
    for debugged, undisturbed in zip(program.result(), record, strict=True):
        assert_close(debugged["values"]["weight"], undisturbed["values"]["weight"])
    board.wait_for_status("ended")
    logged = board.get("tab/log")["lines"]
    assert [moment_of(line["when"]) for line in logged] == [moment for moment, _ in oracle.log]
    assert_close([float(line["text"].rpartition("= ")[2]) for line in logged], [value for _, value in oracle.log])
