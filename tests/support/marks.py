"""The lines of a program that a trailing comment marks, such as `# origin`."""

import ast
from pathlib import Path


def marked_lines(program, definition, mark="# origin"):
    """Return the numbers of the marked lines in one top-level function or class of a file with many cases."""
    source = Path(program).read_text()
    (node,) = (each for each in ast.parse(source).body if getattr(each, "name", None) == definition)
    lines = enumerate(source.splitlines(), 1)
    return [number for number, line in lines if node.lineno <= number <= node.end_lineno and line.endswith(mark)]
