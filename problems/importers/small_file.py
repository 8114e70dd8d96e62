"""One Python file with `reference` and `generate_input`, as `agent new` writes it."""

import ast
import textwrap
from pathlib import Path

from problems.importers import declared, drop_in, statement
from problems.importers.bundle import Bundle, checked_name, entry_script
from problems.importers.syntax import Script, names_used, returned_values
from problems.spec import ProblemError, ProblemRef, ProblemSpec, Source

REFERENCE, GENERATOR = "reference", "generate_input"
_INTEGERS_MAY_DIFFER = """\
As an exception to what follows, a few integer outputs may be off by `TOLERANCE["integers"]`, where rounding is a close
call."""
_CHECK_OUTPUT = "As an exception to what follows, `check_output` below decides whether the integer outputs are right."
_CONSTANTS = """\
**Constants.** {} stay the same over many calls. The file may define `prepare(constants)`, which gets them as a dict by
name and is not timed: use it to pack, convert or fold them. Its result, which may be any Python value, then comes back
in `custom_kernel(data, prepared)`, where `data` is still whole. Several sets of constants take turns in one process, so
keep nothing of them anywhere else, and leave `prepared` as it is."""
_GRADIENTS = """\
**Gradients.** Forward and backward are checked and timed together. {} arrive with `requires_grad`, and the judge calls
`torch.autograd.grad` on the result with a random upstream gradient. So wrap your kernels in a
`torch.autograd.Function`. Each gradient is held to the same accuracy as an output. On a small shape the kernel is also
called under `torch.no_grad()`, and with each of them alone requiring a gradient. Peak memory is measured too: keep it
near that of the peer that needs least. But do not save memory by overwriting the upstream gradient, even if a peer
does. In a model other operations may share it, so it would have to be copied for you at every step."""


def recognises(script: Script) -> bool:
    return script.defines(REFERENCE) and script.defines(GENERATOR)


def pack(path: Path) -> ProblemRef:
    bundle = Bundle()
    bundle.add_module(path.name, path, [path.parent])
    script = Script(path.name, bundle.files[path.name])
    declared.refuse_misspelt_names(script)  # here, and not in `spec`: a log that holds such a file must still open
    for name in _names(script, "FILES"):
        if not name.endswith(".py"):
            bundle.add_data(name, path.parent / checked_name(name))
        elif checked_name(name) not in bundle.files:
            bundle.add_module(name, path.parent / checked_name(name), [path.parent])
    return ProblemRef(name=path.stem, kind="file", files=bundle.files, entry=path.name)


def support_names(ref: ProblemRef) -> list[str]:
    return statement.support_names(ref)


def spec(ref: ProblemRef) -> ProblemSpec:
    script = entry_script(ref)
    script.refuse_unsupported([REFERENCE], allows_backward=True)
    function, written, tolerance = _function(script), outputs(script), script.definition("TOLERANCE")
    is_weighted = script.defines("SHAPE_WEIGHTS") and not declared.is_the_files_own(script, "SHAPE_WEIGHTS")
    must_write = (
        f"It must leave in {_quoted(written)} what that leaves there, written in place: "
        "the contents are checked after the call. It changes no other input."
    )
    text = statement.compose(
        ref,
        ast.get_docstring(script.tree) or "",
        f"`custom_kernel(data)` gets `data = {_tuple(parameters(script))}`, the arguments of `{function.name}` below, "
        f"and returns {'what that returns' if returns_value(script) else 'nothing'}. "
        + (must_write if written else "It leaves the inputs unchanged."),
        f"`{GENERATOR}` makes the inputs. Each of `SHAPES` is checked and timed, and "
        + (
            "the aim is their total time, weighted by `SHAPE_WEIGHTS`"
            if is_weighted
            else "the first is the one to make fast"
        )
        + ". `TEST_SHAPES` are only checked. A kernel may assume only what holds for all of them. Without a GPU, "
        "large sizes are cut down.",
        _CONSTANTS.format(_quoted(constants(script))) if constants(script) else "",
        _GRADIENTS.format(_quoted(gradients(script))) if gradients(script) else "",
        _INTEGERS_MAY_DIFFER if tolerance and "integers" in ast.dump(tolerance) else "",
        _CHECK_OUTPUT if _has_checker(script) else "",
        importable=support_names(ref),
    )
    return ProblemSpec(
        ref=ref,
        summary=statement.summary(ast.get_docstring(script.tree) or ast.get_docstring(function), ref.name),
        statement=text,
        starter=Source(code=_starter(script)),
        starter_structure=statement.STARTER_STRUCTURE,
    )


def footer(ref: ProblemRef, kernel: Script) -> str:
    """The original function's name and signature, around the kernel."""
    script = entry_script(ref)
    return drop_in.wrapper(script, _function(script), f"custom_kernel({_tuple(parameters(script))})", kernel)


def function_name(script: Script) -> str:
    return _function(script).name


def reference_module(script: Script) -> str:
    """For an export: the code of the reference, and `reference_of_data`, which is called as a kernel is."""
    names = parameters(script)
    adapter = (
        f"def reference_of_data(_data):\n    {_tuple(names)} = _data\n    return _reference({_arguments(script)})\n"
    )
    return f"{drop_in.module_with(script, [REFERENCE])}\n\n_reference = {REFERENCE}\n\n\n{adapter}"


def parameters(script: Script) -> list[str]:
    """The reference's parameters, which are the items of `data`."""
    arguments = _function(script).args
    return [argument.arg for argument in (*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs)]


def returns_value(script: Script) -> bool:
    return bool(returned_values(_function(script)))


def outputs(script: Script) -> list[str]:
    """The parameters that a kernel must write."""
    names, known = _names(script, "OUTPUTS"), parameters(script)
    if unknown := [name for name in names if name not in known]:
        raise ProblemError(f"{script.name}: OUTPUTS names {unknown[0]!r}, but the parameters are {', '.join(known)}")
    if not names and not returns_value(script):
        raise ProblemError(
            f"{script.name}: {REFERENCE} returns nothing. Return the result, or list the arguments that it writes, "
            'as in OUTPUTS = ["out"]'
        )
    return names


def constants(script: Script) -> list[str]:
    """The parameters that stay the same between calls."""
    return declared.argument_names(script, "CONSTANTS", parameters(script))


def gradients(script: Script) -> list[str]:
    """The parameters whose gradients a kernel must give."""
    names = declared.argument_names(script, "GRADIENTS", parameters(script))
    if names and outputs(script):
        raise ProblemError(f"{script.name}: GRADIENTS cannot go with OUTPUTS. Let the reference return its results")
    return names


def peer_source(script: Script, name: str) -> Source:
    """A kernel file that calls one of `PEERS` as the reference is called."""
    names, call = parameters(script), f"PEERS[{name!r}]({_arguments(script)})"
    code = script.source(script.statements)
    return Source(code=f"{code}\n\n\ndef custom_kernel(data):\n    {_tuple(names)} = data\n    return {call}\n")


def _arguments(script: Script) -> str:
    """The parameters, as they stand in a call of the reference."""
    by_name = {each.arg for each in _function(script).args.kwonlyargs}
    return ", ".join(f"{name}={name}" if name in by_name else name for name in parameters(script))


def _has_checker(script: Script) -> bool:
    found = script.definition("check_output")
    is_one = isinstance(found, ast.FunctionDef) and len(found.args.args) == 3
    return is_one and not declared.is_the_files_own(script, "check_output")


def _names(script: Script, constant: str) -> list[str]:
    value = script.literal(constant, [])
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ProblemError(f"{script.name}: {constant} must be a list of names")
    return list(names)


def _function(script: Script) -> ast.FunctionDef:
    """The reference's `def`, also through `reference = my_function`."""
    found = script.definition(REFERENCE)
    if isinstance(found, ast.Assign) and isinstance(found.value, ast.Name):
        found = script.definition(found.value.id)
    if not isinstance(found, ast.FunctionDef):
        raise ProblemError(f"{script.name}: {REFERENCE} must be a `def` in this file; it may call anything you like")
    if found.args.vararg or found.args.kwarg:
        raise ProblemError(f"{script.name}, line {found.lineno}: name each parameter, in place of *args or **kwargs")
    return found


def _quoted(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _tuple(names: list[str]) -> str:
    return f"({', '.join(names)}{',' * (len(names) == 1)})"


def _starter(script: Script) -> str:
    """The reference's body as `custom_kernel`, which leaves its own name free for the export."""
    function = _function(script)
    lines = script.text.split("\n")
    body = function.body[bool(ast.get_docstring(function)) :] or function.body
    indent = lines[body[0].lineno - 1][: body[0].col_offset]
    if indent.isspace():
        code = "\n".join(lines[body[0].lineno - 1 : function.end_lineno])
    else:
        indent = "    "
        code = textwrap.indent("\n".join(map(ast.unparse, body)), indent)
    decorators = "".join(f"@{ast.unparse(decorator)}\n" for decorator in function.decorator_list)
    if script.takes_gradients([REFERENCE]) and not gradients(script):
        decorators = f"@torch.enable_grad()\n{decorators}"
    used = set().union(*map(names_used, [*body, *function.decorator_list])) - set(parameters(script))
    parts = [
        script.source([*script.future_imports(), *script.needed_by(used | {"torch"})]),
        f"{decorators}def custom_kernel(data):\n{indent}{_tuple(parameters(script))} = data\n{code}\n",
    ]
    return "\n\n\n".join(filter(None, parts))
