"""The lines of a program that end in a marking comment, such as `# origin`."""

import ast
import functools


def marked_in(path, definition, mark="# origin"):
    """Return the numbers of the marked lines in one top-level function or class alone."""
    file, node = _definitions(path)[definition]
    lines = file.read_text().splitlines()
    return [at for at in range(node.lineno, node.end_lineno + 1) if lines[at - 1].endswith(mark)]


def marked_lines(path, case, mark):
    """Return each marked line, as (file, number), in the function `case` and in all that it names.

    Names are followed to the top-level definitions of the program and of its sibling modules, so that another case's
    mark does not count.
    """
    found, seen = set(), set()
    waiting = [_definitions(path)[case]]
    while waiting:
        file, node = waiting.pop()
        if node in seen:
            continue
        seen.add(node)
        found |= {(file, at) for at in marked_in(file, node.name, mark)}
        known = _definitions(file)
        waiting += [known[name] for name in _free_names(node) if name in known]
    return found


@functools.cache
def _definitions(path):
    """Return the file and the node of each function and class that the module defines, or imports from a sibling."""
    found = {}
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = path, node
        elif isinstance(node, ast.ImportFrom) and (sibling := path.with_name(f"{node.module}.py")).exists():
            theirs = _definitions(sibling)
            found |= {each.name: theirs[each.name] for each in node.names if each.name in theirs}
    return found


def _free_names(definition):
    nodes = list(ast.walk(definition))
    names = [each for each in nodes if isinstance(each, ast.Name)]
    own = {each.id for each in names if isinstance(each.ctx, ast.Store)}
    own |= {each.name for each in nodes if isinstance(each, ast.FunctionDef | ast.ClassDef)}
    return {each.id for each in names} - own
