"""Each way of seeing lines reports every run of a statement exactly once. These need no framework."""

import gc
import itertools
import os
import sys
import textwrap
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tb_debugger_plugin.agent.lines.monitoring import Monitor
from tb_debugger_plugin.agent.lines.tracing import Tracer
from tb_debugger_plugin.engine.sources import moved_lines
from tb_debugger_plugin.schema.statements import statements_in

NUMBERS = itertools.count()
# Before Python 3.12, a function that exists is rewritten, and one that is running is traced.
WHEN = ["before_loading", "before_the_call", "while_running"]


def hits_of(folder, source, lines, when):
    """Runs the source's `main(arm)` with breakpoints on the lines. Gives the lines that were hit, and its result."""
    path = folder / f"program{next(NUMBERS)}.py"
    path.write_text(source)
    hits = []

    def reached(_, line):
        hits.extend([line] * (line in lines))

    watcher = Monitor(reached) if hasattr(sys, "monitoring") else Tracer(reached, tuple)

    def arm():
        watcher.watch({str(path): frozenset(lines)}, (), None)

    try:
        if when == "before_loading":
            arm()
        exec(watcher.loading(compile(source, str(path), "exec")), names := {})
        hits.clear()
        if when == "before_the_call":
            arm()
        return hits, names["main"](arm)
    finally:
        watcher.close()


def _indented(lines):
    return [f"    {line}" for line in lines]


# `ran` notes its caller's line, and so is the program's own record. It is first in each statement.
def _compound(inner):
    return st.one_of(
        inner.map(lambda body: ["for _ in ran() or range(2):", *_indented(body)]).map(_noting_turns),
        st.builds(lambda a, b: ["if ran() or next(coin):", *_indented(a), "else:", *_indented(b)], inner, inner),
        inner.map(lambda body: ["with ran() or suppress(KeyError):", *_indented(body)]),
        inner.map(lambda body: ["while ran() or next(coin):", *_indented(body)]),
        st.builds(lambda a, b: ["try:  # unmarked", *_indented(a), "finally:", *_indented(b)], inner, inner),
    )


def _noting_turns(lines):
    return [lines[0].replace("ran() or range(2)", "turns()"), *lines[1:]]


def _joined(blocks):
    return [line for block in blocks for line in block]


SIMPLE = st.sampled_from(
    [
        ["x = ran()"],
        ["x = ran(); y = 1"],
        ["x = ran() or [each for each in range(3)]"],
        ["x = ran() or max(", "    1,", "    2 if next(coin)", "    else 3,", ")"],
        ["ran() or next(coin) and {}[0]"],
    ]
)
BLOCKS = st.recursive(SIMPLE, lambda inner: _compound(inner) | st.lists(inner, min_size=2, max_size=3).map(_joined))
HEAD = """\
import itertools, sys
from contextlib import suppress
def main(arm):
    record, coin = [], itertools.chain([True, False, False, True, True, False] * 5, itertools.repeat(False))
    def ran():
        record.append(sys._getframe(1).f_lineno)
    def turns():
        line = sys._getframe(1).f_lineno
        return (turn for turn in range(3) if not record.append(line) and turn < 2)
    arm()
    with suppress(KeyError):
"""


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """Hide the objects that exist already from the search for functions, which walks the heap for each program."""
    gc.freeze()
    with mock.patch("gc.get_freeze_count", return_value=0):  # Or the tracer would not trust its search, and trace.
        yield
    gc.unfreeze()


@pytest.mark.parametrize("when", WHEN)
@settings(max_examples=int(os.getenv("LINE_EXAMPLES", "25")))
@given(BLOCKS)
def test_every_run_of_a_statement_is_one_hit(tmp_path_factory, when, block):
    source = HEAD + "\n".join([*_indented(_indented(block)), "    return record", ""])
    numbered = list(enumerate(source.splitlines(), 1))[HEAD.count("\n") :]
    lines = {number for number, text in numbered if "ran()" in text or "turns()" in text}
    hits, record = hits_of(tmp_path_factory.getbasetemp(), source, lines, when)
    assert hits == record


@pytest.mark.parametrize("when", WHEN)
def test_closures_lambdas_generators_methods_and_handlers_all_stop(tmp_path, when):
    source = textwrap.dedent('''\
        class Base:
            def __scale(self): return 2  # 1
            def scale(self): return self.__scale()
        class Child(Base):
            def scale(self):
                """It keeps its text."""
                return super().scale() + 1  # 1
        def numbers():
            for number in range(3):
                if number == 1:
                    continue  # 1
                yield number  # 2
        def main(arm):
            arm()
            def later(x):
                return x + 1  # 2
            doubled = list(map(
                lambda x: 2 * x,  # 2
                numbers(),
            ))
            try:
                {}[0]
            except KeyError:  # 1
                pass  # 1
            return [later(each) for each in doubled], Child().scale(), Child.scale.__doc__
    ''')
    wanted = {number: int(text[-1]) for number, text in enumerate(source.splitlines(), 1) if "  # " in text}
    hits, result = hits_of(tmp_path, source, set(wanted), when)
    assert {line: hits.count(line) for line in hits} == wanted
    assert result == ([1, 5], 3, "It keeps its text.")


def test_a_statement_does_not_run_again_when_its_annotations_are_read(tmp_path):
    source = textwrap.dedent("""\
        import dataclasses, typing
        def main(arm):
            arm()
            @dataclasses.dataclass
            class Options:
                rate: float = 0.1
            def scaled(x: int) -> float:
                return x
            return list(typing.get_type_hints(Options)), list(typing.get_type_hints(scaled))
    """)
    assert hits_of(tmp_path, source, {6, 7}, "before_the_call") == ([6, 7], (["rate"], ["x", "return"]))


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the syntax is newer")
def test_a_statement_with_type_parameters_is_one_hit(tmp_path):
    source = textwrap.dedent("""\
        def main(arm):
            arm()
            type Many[T] = list[T]
            def first[T: int](x: T) -> T:
                return x
            return first(1)
    """)
    assert hits_of(tmp_path, source, {3, 4, 5}, "before_the_call") == ([3, 4, 5], 1)


def test_nothing_is_left_behind_and_a_function_with_a_breakpoint_needs_no_tracing(tmp_path):
    source = "import sys\ndef main(arm):\n    return sys.gettrace(), main\n"
    tracing = sys.gettrace(), sys.settrace
    hits, (trace, main) = hits_of(tmp_path, source, {3}, "before_the_call")
    assert (hits, trace) == ([3], tracing[0])
    assert (sys.gettrace(), sys.settrace) == tracing
    assert main.__code__ in compile(source, "", "exec").co_consts


def test_only_lines_with_code_take_a_breakpoint():
    source = '''\
@decorated
def f(
    x,
):
    """Text."""
    global y

    # A comment.
    if x:
        z: int
    else:
        return g(
            # Another.
            1)
'''
    assert statements_in(source.splitlines()).first_line == {1: 1, 2: 1, 3: 1, 9: 9, 12: 12, 14: 12}
    assert statements_in(["def broken(:", "", "x"]).first_line == {1: 1, 3: 3}


def test_lines_are_followed_through_an_edit():
    assert moved_lines(["a", "b", "c", "d", "e"], ["new", "a", "    b", "C", "e"]) == {1: 2, 2: 3, 3: 4, 4: 4, 5: 5}
    assert moved_lines(["a", "b", "c"], ["a", "c"]) == {1: 1, 3: 2}
