"""Parsing Python from several threads, as sessions that run side by side do."""

import ast
import threading
import warnings

# Before Python 3.11.8 and 3.12.2, two parses at once can raise SystemError. Warning filters are shared too.
_ONE_AT_A_TIME = threading.RLock()


def parse(code: str, name: str = "<unknown>") -> ast.Module:
    """As `ast.parse`, but with no warnings: those are left to whoever runs the code."""
    with _ONE_AT_A_TIME, warnings.catch_warnings(action="ignore"):
        return ast.parse(code, name)


def parsed(code: str) -> ast.Module | None:
    """The tree, or None if `code` is not Python."""
    try:
        return parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
