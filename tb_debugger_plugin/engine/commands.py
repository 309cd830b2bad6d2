"""Run control and edits of breakpoints. Each function raises ValueError if it refuses."""

import math
import os
from collections.abc import Callable, Iterable
from typing import Literal

from msgspec import Struct, structs

from ..schema.catalog import BEFORE_UPDATE, INPUT_SUFFIX, STEP_START
from ..schema.control import Breakpoint, Condition, Plan
from ..schema.variables import AnyVariables
from ..tensors import expressions, limits
from .debugger import Armed, Debugger
from .program import BreakpointTable, Program

# Within a step, weights are met first, then the forward pass, and these after it.
_KIND_ORDER = {"weight": -1, "buffer": -1, "optimizer": -1, "loss": 1, "gradient": 2, "weight_gradient": 3}
_ARMS: dict[str, Armed] = {"until_nonfinite": "nonfinite", "until_spike": "spike"}
_WAIT_SECONDS = 15  # A command waits so many seconds for a download.


class Stale(ValueError):
    """The error for a command that answers a stop that is over."""


class Command(Struct, frozen=True, forbid_unknown_fields=True):
    """An instruction to a program on how far to run."""

    action: Literal[
        "step", "next_step", "continue", "steps", "to_tensor", "until", "until_nonfinite", "until_spike", "pause",
        "detach", "step_over", "step_into", "step_out", "examine",
    ]  # fmt: skip
    stop: int | None = None  # The stop that it answers; None while the program runs.
    steps: int = 1  # For `steps`.
    tensors: tuple[str, ...] = ()  # For `to_tensor`, and for `until`, where none means all.
    condition: Condition | None = None  # For `until`.
    # At a fault, every command but Detach skips the bad update. With `skip_update` it is refused if it cannot.
    skip_update: bool = False
    let_through: bool = False  # At a fault, this applies the bad update. After a NaN, that disarms the check.


def refuse_if_saved(program: Program | None) -> None:
    if program and program.capabilities.is_saved:
        raise ValueError("this is a saved stop, which can only be read: there is no program to run or to change")


def run(debugger: Debugger, program: Program, command: Command) -> None:
    refuse_if_saved(program)
    with debugger.changing():
        if not debugger.wait_for(lambda: not any(each.downloads for each in debugger.group_of(program)), _WAIT_SECONDS):
            raise ValueError("a download is still reading from this stop, and the program can go on once that is done")
        if program.link is None or not program.can_pause:
            what = "not a program that pauses" if program.link else "gone"
            raise Stale(f"{program.name} cannot be controlled: it is {what}")
        if command.action == "pause" and program.stop:
            return
        if command.action != "detach" and command.stop != (program.stop and program.stop.id):
            raise Stale("the program has moved on since this command was given")
        if command.action != "detach" and any(rank.is_saving for rank in debugger.group_of(program)):
            raise ValueError("the program is saving this stop, and can go on once that is done")
        if command.skip_update and not (program.stop and program.stop.origin and program.stop.origin.can_skip):
            raise ValueError("there is no update to skip at this stop")
        if command.let_through and (command.skip_update or not (program.stop and program.stop.origin)):
            raise ValueError("only a bad update that is not skipped can be let through")
        plan = _plan(program, command)
        for rank in debugger.group_of(program):
            rank.banked_acks = 0
            if command.action == "pause":
                rank.plan = plan
                debugger.send_orders(rank)
        if command.action != "pause":
            armed = _ARMS.get(command.action) if program.capabilities.finds_origins else None
            debugger.run_on(program, plan, armed, command.let_through or command.action == "detach")


def _plan(program: Program, command: Command) -> Plan:
    names = tuple(_known(program, name) for name in command.tensors)
    match command.action:
        case "next_step":
            upcoming = program.stop.next_step if program.stop else None
            return Plan("to_step", step=program.step + 1 if upcoming is None else upcoming)
        case "steps":
            if not 1 <= command.steps < 1 << 53:
                raise ValueError("the number of steps must be 1 or more")
            return Plan("to_step", step=program.step + command.steps)
        case "to_tensor":
            if not names:
                raise ValueError("name the tensor to continue to")
            return Plan("to_tensor", tensors=names)
        case "until":
            if command.condition is None:
                raise ValueError("give the condition to continue until")
            return Plan("until", tensors=names, condition=command.condition)
        case "until_spike" if not program.capabilities.finds_origins:
            raise ValueError("only a program attached with tbdbg.attach() or tb-debugger run can run until a spike")
        case "until_nonfinite" | "until_spike":
            return Plan("until", condition=None if program.capabilities.finds_origins else Condition("nonfinite"))
        case "examine":
            if why := why_no_experiments(program):
                raise ValueError(why)
            stop = program.stop
            assert stop is not None
            is_whole = stop.reason in ("step_start", "pause", "examined") and stop.batch is None and not stop.part
            return Plan("examine", step=stop.step if is_whole or stop.next_step is None else stop.next_step)
        case "step_over" | "step_into" | "step_out" if not (program.stop and program.stop.can_step):
            raise ValueError("the program can go on line by line only from a stop in eager Python code")
        case mode:
            return Plan(mode)


def why_no_experiments(program: Program) -> str:
    if program.capabilities.is_saved:
        return "a saved stop has no program to experiment on"
    if not program.capabilities.runs_experiments:
        return "only a program attached with tbdbg.attach() or tb-debugger run can run experiments"
    if program.link is None or program.status == "detached":
        return "the program is gone, so run it again to experiment on it"
    if program.stop is None:
        return "choose a paused rank to experiment on" if program.job else "pause the program to run experiments"
    if program.stop.origin and program.stop.origin.ended_in:
        return "the program ends at this stop, so it has no update to experiment on"
    return ""


def _known(program: Program, name: str) -> str:
    if (full := program.resolve(name)) is None:
        raise ValueError(f"no tensor is named {name!r:.200}")
    return full


def acknowledge(debugger: Debugger, program: Program | None) -> None:
    """Carry out the classic Step. An early one is banked for the next pause."""
    with debugger.changing():
        if program is None or program.link is None or not program.can_pause:
            debugger.unclaimed_acks += 1
        elif program.stop:
            debugger.run_on(program, Plan("step"))
        else:
            program.banked_acks += 1


def edit_breakpoints(
    debugger: Debugger,
    program: Program | None,
    add: Iterable[Breakpoint],
    is_removed: Callable[[Breakpoint], bool],
    for_later_programs: bool = False,
) -> None:
    """Edit the breakpoints of every rank. With no program, or `for_later_programs`, also of programs to come."""
    refuse_if_saved(program)
    with debugger.changing():
        added: BreakpointTable = dict.fromkeys(_checked(program, each) for each in add)
        ranks = debugger.group_of(program) if program else []
        tables = [rank.breakpoints for rank in ranks]
        if program is None or for_later_programs:
            tables.append(debugger.default_breakpoints)
        if any(len(table.keys() | added.keys()) > limits.BREAKPOINTS for table in tables):
            raise ValueError(f"a program may have at most {limits.BREAKPOINTS:,} breakpoints")
        for table in tables:
            for point in list(filter(is_removed, table)):
                del table[point]
            table.update(added)
        debugger.default_breakpoints_version += 1
        for rank in ranks:
            rank.breakpoints_version += 1
            debugger.send_orders(rank)


def _checked(program: Program | None, point: Breakpoint) -> Breakpoint:
    """Return a breakpoint once checked. One without a tensor goes to the last that it reads, or the step's start."""
    if len(point.tensor) > limits.NAME_LENGTH:
        raise ValueError(f"a tensor's name may have at most {limits.NAME_LENGTH:,} characters")
    if point.action == "log" and not point.message.strip():
        raise ValueError("a log point needs an expression to print")
    if point.from_hit < 0 or point.from_hit >= 1 << 53:
        raise ValueError("a hit count must be a whole number from 0")
    texts = [text for text in (point.condition, point.message) if text]
    if point.file or point.line:
        _check_line(program, point, texts)
        return point
    if not texts:
        return point if point.tensor else structs.replace(point, tensor=STEP_START)
    if program is None:
        raise ValueError("attach a program first, so that the tensors' names can be checked")
    parsed = [_parsed(program, text) for text in texts]
    if any(each.operands[place][0].endswith(".grad") for each in parsed for place in each.tested_for_none):
        return structs.replace(point, tensor=point.tensor or BEFORE_UPDATE)  # One that is None is never computed.
    read = {name for each in parsed for name, _ in each.tensors}
    read |= {name.removesuffix(INPUT_SUFFIX) for name in read if name not in program.catalog.tensors}
    listed = (program.earlier_catalog.tensors if program.earlier_catalog else {}) | program.catalog.tensors
    in_order = sorted((name for name in listed if name in read), key=lambda name: _KIND_ORDER.get(listed[name].kind, 0))
    last = in_order[-1] if in_order else STEP_START
    return structs.replace(point, tensor=point.tensor or last)


def _check_line(program: Program | None, point: Breakpoint, texts: list[str]) -> None:
    if program is None or not program.capabilities.breaks_on_lines:
        raise ValueError("only a program attached with tbdbg.attach() or tb-debugger run can break on a line")
    if point.tensor or point.action == "watch":
        raise ValueError("a breakpoint on a line can pause or log, and names no tensor")
    if point.file not in program.sources.files and point not in program.breakpoints:
        raise ValueError(f"the program sent no file called {point.file!r:.300}")
    if point.file in program.sources.files and point.line not in program.sources.executable_lines(point.file):
        raise ValueError(f"line {point.line} of {os.path.basename(point.file)} has no code that runs")
    for text in texts:
        _parsed(program, text)


def _parsed(program: Program, text: str) -> expressions.Expression:
    scope = AnyVariables(program.sources.files.values()) if program.capabilities.has_variables else None
    return expressions.parse(text, program.resolve, scope)


def stop_on_exceptions(debugger: Debugger, program: Program, is_on: bool) -> None:
    """Switch stopping at exceptions on or off, for every rank of the job and for the next run of the script."""
    refuse_if_saved(program)
    if not program.capabilities.stops_on_exceptions:
        raise ValueError("only a program attached with tbdbg.attach() or tb-debugger run can stop on exceptions")
    with debugger.changing():
        for rank in _every_rank(debugger, program):
            rank.on_exception = rank.chose_on_exception = is_on
            debugger.send_orders(rank)


def set_spike_sensitivity(debugger: Debugger, program: Program, sensitivity: float) -> None:
    """Set the sensitivity from the next update on, for every rank of the job and for the next run of the script."""
    refuse_if_saved(program)
    if not program.capabilities.finds_origins:
        raise ValueError("only a program attached with tbdbg.attach() or tb-debugger run looks for spikes")
    if not 0 < sensitivity < math.inf:
        raise ValueError("the sensitivity must be a number above 0, such as 0.5 or 2")
    with debugger.changing():
        for rank in _every_rank(debugger, program):
            rank.chosen_sensitivity = sensitivity
            debugger.send_orders(rank)


def _every_rank(debugger: Debugger, program: Program) -> list[Program]:
    """Return the ranks of the program's job, connected or not."""
    return [each for each in debugger.programs.values() if program.job and each.job == program.job] or [program]


def set_watches(debugger: Debugger, program: Program, watches: list[str]) -> None:
    with debugger.changing():
        if len(watches) > limits.WATCHES:
            raise ValueError(f"a program may have at most {limits.WATCHES} watch expressions")
        for text in set(watches) - set(program.watches):
            _parsed(program, text)
        for rank in debugger.group_of(program):
            rank.watches = list(dict.fromkeys(watches))
            debugger.send_orders(rank)
