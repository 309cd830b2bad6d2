"""Reading an exception: what it says, the frames that it was raised in, and whether it is about a NaN or an Inf.

Frameworks hide the first two. Keras and AutoGraph wrap an error in another and cut frames out of its traceback, and
an error from a graph or from a loader's worker has its traceback only as text.
"""

import ast
import dis
import re
import traceback
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType
from typing import NamedTuple

from ....schema.catalog import Line, user_line
from ....schema.text import printable
from ... import sources
from ...stacks import from_first_user_frame, is_own, is_users, line_at

_LONGEST_MESSAGE = 2_000
_LONGEST_TRACEBACK = 100_000
_DEPTH = 200
_USAGE_STATUS = 2  # Parsers of command lines exit so.
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_QUOTED_FRAME = re.compile(r'^ *File "(.+\.py)", line (\d+), in (\S+).*\n(?:(?: {4,}(?!File |\w+: ).*)?\n)*', re.M)
_GRAPH_NODE = re.compile(r"\{\{function_node [^}]*\}\} ?|\s*\[\[(?:\{\{)?[\w/]+.*?\]\]|\s*\[Op:[^\]]*\]( name: *\S*)?")
_NODE_DEFINITION = re.compile(r"'\{\{node [^}]*\}\} = (\w+)\[.*?\)'")
# Besides the plain words, these are how distributions, losses and decompositions complain of non-finite input.
_COMPLAINT = re.compile(
    r"\b(nans?|infs?)\b|finite|infinit|between 0 and 1|invalid values|converge|diverge|ill-conditioned", re.IGNORECASE
)
_TEST = re.compile(r"is_?(nan|inf|finite)|\b(nan|inf)\b", re.IGNORECASE)


class Raised(NamedTuple):
    """What an exception says of itself."""

    name: str
    message: str
    stack: tuple[Line, ...]
    frames: list[tuple[FrameType, int]]  # Each has the line that it was at, outermost first.

    @property
    def headline(self) -> str:
        return ": ".join(filter(None, [self.name, self.message.partition("\n")[0]]))


def read(error: BaseException) -> Raised:
    errors = _unwrapped(error)
    frames = _frames(errors)
    lines = [line_at(frame.f_code.co_filename, number, frame.f_code.co_name) for frame, number in frames]
    stack = from_first_user_frame(lines)
    texts = [_text(each) for each in errors]
    quoted = next(filter(None, map(_quoted_frames, texts)), ())
    if user_line(quoted) and user_line(quoted) not in stack[-1:]:
        is_whole = bool(stack) and (stack[0].file, stack[0].function) == (quoted[0].file, quoted[0].function)
        stack = quoted if is_whole else stack + quoted
    name = type(error).__name__
    message = _GRAPH_NODE.sub("", _QUOTED_FRAME.split(texts[-1])[-1]).strip().removeprefix(f"{name}: ")
    message = _NODE_DEFINITION.sub(r"\1", message)
    return Raised(name, message[:_LONGEST_MESSAGE], stack[-_DEPTH:], frames[-_DEPTH:])


def behind(ending: BaseException | None) -> BaseException | None:
    """Return the exception that a failing exit was handling, as Hydra's is, or else the ending itself.

    A library that exits may do so through exceptions of its own, such as a usage error. Those are only looked behind.
    """
    if not isinstance(ending, SystemExit) or ending.code in (None, 0):
        return ending
    library = _exiting_library(ending)
    if library and ending.code == _USAGE_STATUS:
        return ending
    chain = list(_chain(ending))
    for place, error in enumerate(chain):
        if isinstance(error, KeyboardInterrupt):  # Ctrl-C may have come while anything was being handled.
            break
        if isinstance(error, Exception) and type(error).__module__.partition(".")[0] != library:
            # Behind a library's own error may be no more than the bad flag that it could not parse.
            frames = (frame for each in chain[1 : place + 1] for frame, _ in traceback.walk_tb(each.__traceback__))
            return error if place == 1 or any(is_users(each.f_code.co_filename) for each in frames) else ending
    return ending


def _exiting_library(ending: SystemExit) -> str | None:
    """Return the package that called for the exit, unless the program did so itself."""
    for frame, _ in reversed(list(traceback.walk_tb(ending.__traceback__))):
        path, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
        if not is_own(path) and module != "_sitebuiltins":  # The built-in `exit` is there.
            return None if is_users(path) else module.partition(".")[0]
    return None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Return the error, the one that it came of, and so on."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def printed(error: BaseException) -> str:
    return _COLOUR.sub("", "".join(traceback.format_exception(error)))[-_LONGEST_TRACEBACK:]


def _text(error: BaseException) -> str:
    try:
        return printable(_COLOUR.sub("", str(error)))
    except Exception:  # The program's own `__str__` has failed.
        return ""


def _unwrapped(error: BaseException) -> list[BaseException]:
    """Return the error and those that it only repeats with more words around them."""
    errors = [error]
    for inner in list(_chain(error))[1:]:
        said = _text(inner).strip().partition("\n")[0]
        if not inner.__traceback__ or len(said.split()) < 3 or said not in _text(errors[-1]):
            break
        errors.append(inner)
    return errors


def _frames(errors: list[BaseException]) -> list[tuple[FrameType, int]]:
    """Return the errors' frames. One that has returned still knows its caller, which finds those that were cut out."""
    numbers = {frame: number for each in errors for frame, number in traceback.walk_tb(each.__traceback__)}
    innermost = [frame for frame, _ in traceback.walk_tb(errors[-1].__traceback__)][-1:]
    callers = dict(traceback.walk_stack(innermost[0])) if innermost else {}
    outer = [frame for frame, _ in traceback.walk_tb(errors[0].__traceback__) if frame not in callers]
    frames = [(frame, numbers.get(frame) or callers.get(frame) or 0) for frame in (*outer, *reversed(callers))]
    return [(frame, number) for frame, number in frames if not is_own(frame.f_code.co_filename)]


def _quoted_frames(text: str) -> tuple[Line, ...]:
    found = [each.groups() for each in _QUOTED_FRAME.finditer(text)]
    return from_first_user_frame([line_at(file, int(number), name) for file, number, name in found if not is_own(file)])


def is_about_numbers(error: BaseException) -> bool:
    """Return whether its message complains of them, or the program raised it under a test for them."""
    if isinstance(error, OSError):  # A checkpoint's name may hold the loss.
        return False
    if _COMPLAINT.search(str(error)) or (error.__cause__ is not None and _COMPLAINT.search(str(error.__cause__))):
        return True
    places = [(frame.f_code.co_filename, number) for frame, number in traceback.walk_tb(error.__traceback__)]
    return _is_deliberate(error) and any(_is_under_test(*place) for place in places if is_users(place[0]))


def is_giving_up(error: BaseException) -> bool:
    """Return whether the program's own code chose to fail."""
    return _is_deliberate(error) and not (isinstance(error, SystemExit) and error.code in (None, 0))


def _is_deliberate(error: BaseException) -> bool:
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    if trace is None or isinstance(error, SystemExit | OSError):
        return isinstance(error, SystemExit)
    code = trace.tb_frame.f_code
    return is_users(code.co_filename) and dis.opname[code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"


def _is_under_test(path: str, number: int) -> bool:
    with suppress(SyntaxError):
        return any(
            node.lineno <= number <= ((node.body[-1] if isinstance(node, ast.If) else node).end_lineno or 0)
            and _TEST.search(ast.unparse(node.test))
            for node in ast.walk(ast.parse("\n".join(sources.lines_of(path))))
            if isinstance(node, ast.If | ast.Assert)
        )
    return False
