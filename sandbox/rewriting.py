"""Replacing nodes of a Python file in place, so that its comments and layout stay as they were."""

import ast
from collections.abc import Iterable
from itertools import accumulate

from problems.parsing import parsed

BOM = "\ufeff"


def parse(code: str) -> ast.Module | None:
    """The tree, or None if `code` is not Python. Reporting that is left to whoever runs it."""
    return parsed(code.removeprefix(BOM))


def replace(code: str, edits: Iterable[tuple[ast.expr | ast.stmt, str]]) -> str:
    """`code` with the text of each node replaced. The nodes come from `parse(code)`, and do not overlap."""
    raw = code.removeprefix(BOM).encode()  # the tree's columns count bytes
    starts = [0, *accumulate(len(line) for line in raw.splitlines(keepends=True))]
    for node, text in sorted(edits, key=lambda edit: (edit[0].lineno, edit[0].col_offset), reverse=True):
        assert node.end_lineno is not None and node.end_col_offset is not None
        first, last = starts[node.lineno - 1] + node.col_offset, starts[node.end_lineno - 1] + node.end_col_offset
        raw = raw[:first] + text.encode() + raw[last:]
    return BOM * code.startswith(BOM) + raw.decode()
