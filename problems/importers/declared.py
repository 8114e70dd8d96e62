"""A problem file's optional lists of arguments. An older file may use one of these names for something else."""

import ast
import difflib

from problems.importers.syntax import Script, names_bound, names_used
from problems.spec import ProblemError

_ROOTS = ["reference", "generate_input", "ref_kernel", "check_implementation", "Model", "get_inputs", "get_init_inputs"]
_OPTIONAL = (
    *("SHAPES", "TEST_SHAPES", "SHAPE_WEIGHTS", "TOLERANCE", "OUTPUTS", "FILES", "AS_DRAWN", "FAMILIES"),
    *("CONSTANTS", "GRADIENTS", "PEERS", "check_output"),
)


def argument_names(script: Script, constant: str, parameters: list[str]) -> list[str]:
    """The parameters that `constant` lists. None if it lists other things, or if the file's own code uses it."""
    try:
        value = ast.literal_eval(script.value(constant) or "")
    except (ValueError, TypeError, SyntaxError):
        return []
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        return []
    is_meant = any(difflib.get_close_matches(name, parameters) for name in names)
    if not is_meant or is_the_files_own(script, constant):
        return []
    if unknown := [name for name in names if name not in parameters]:
        known = ", ".join(parameters)
        raise ProblemError(f"{script.name}: {constant} names {unknown[0]!r}, but the parameters are {known}")
    return list(dict.fromkeys(names))


def is_the_files_own(script: Script, constant: str) -> bool:
    """Whether the reference or the generator depends on `constant`, which is then not addressed to Warplog."""
    return any(constant in names_used(statement) for statement in script.needed_by(_ROOTS))


def _has_form_of(name: str, statement: ast.stmt) -> bool:
    """Whether what `statement` defines could be given that name of ours."""
    if isinstance(statement, ast.FunctionDef) or name == "check_output":
        return isinstance(statement, ast.FunctionDef) and name == "check_output" and len(statement.args.args) == 3
    try:
        value = ast.literal_eval(getattr(statement, "value", None) or "")
    except (ValueError, TypeError, SyntaxError):
        return name in ("SHAPES", "TEST_SHAPES", "FAMILIES", "PEERS")
    items = value if isinstance(value, list | tuple) else [value]
    if name in ("SHAPES", "TEST_SHAPES"):
        return all(isinstance(item, dict) for item in items)
    if name in ("TOLERANCE", "SHAPE_WEIGHTS"):
        return all(isinstance(item, int | float | dict) for item in items)
    are_names = all(isinstance(item, str) and (name == "FILES" or item.isidentifier()) for item in items)
    return are_names and name not in ("FAMILIES", "PEERS")


def refuse_misspelt_names(script: Script) -> None:
    """Raise for a name that nothing in the file uses, and that is nearly one of ours which the file lacks."""
    used = {node.id for node in ast.walk(script.tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    ours = {name.upper(): name for name in _OPTIONAL}
    for statement in script.statements:
        unused = (
            names_bound(statement) - used if isinstance(statement, ast.Assign | ast.AnnAssign | ast.FunctionDef) else ()
        )
        for name in sorted(set(unused) - set(_OPTIONAL)):
            for close in difflib.get_close_matches(name.upper(), ours, n=1, cutoff=0.8):
                if (
                    _has_form_of(ours[close], statement)
                    and not name.startswith("_")
                    and not script.defines(ours[close])
                ):
                    raise ProblemError(
                        f"{script.name}, line {statement.lineno}: nothing uses {name}. Did you mean {ours[close]}?"
                    )
