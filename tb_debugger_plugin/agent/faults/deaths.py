"""Whether the error that ended a program is about a NaN or an Inf."""

import ast
import dis
import re
import traceback
from contextlib import suppress

from .. import sources
from ..stacks import is_users

# Besides the plain words, these are how distributions, losses and decompositions complain of non-finite input.
_COMPLAINT = re.compile(
    r"\b(nans?|infs?)\b|finite|infinit|between 0 and 1|invalid values|converge|diverge|ill-conditioned", re.IGNORECASE
)
_TEST = re.compile(r"is_?(nan|inf|finite)|\b(nan|inf)\b", re.IGNORECASE)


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
