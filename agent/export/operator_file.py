"""The text of an export that is a PyTorch operator: the record, the sources, the runtime, and the user's names."""

import ast
import builtins
import hashlib
import pprint
import re
import textwrap
from collections import defaultdict
from pathlib import Path
from typing import Any

from agent.export.record import checked
from problems.catalog import export_footer
from problems.importers import drop_in, small_file
from problems.importers.bundle import BINARY, checked_name, entry_script
from problems.importers.syntax import Script, names_bound
from problems.parsing import parse
from problems.spec import ProblemRef
from sandbox import rewriting
from sandbox.verdict import Verdict

_RUNTIME = Path(__file__).with_name("runtime")
_SIGNATURE = Path(rewriting.__file__).with_name("signature.py")
_FILE = '''\
"""A GPU kernel as a PyTorch operator. Written by Warplog, which it does not need.

A call runs KERNEL if it is like those in RECORD, on which the kernel was checked. Strided and misaligned tensors are
copied first. Any other call runs REFERENCE, with one warning, or raises if WARPLOG_STRICT=1 is set.
The names to import are at the end of the file.
"""

RECORD = {record}

{sources}


def _make_operator():
    """The guards, the gradients and the registration with `torch.library`."""
{runtime}

    sources = {{{table}}}
    return ExportedOperator(RECORD, sources, FILES, globals().get("__file__", "export"))


OPERATOR = _make_operator()
{problem} = OPERATOR.problem


def __getattr__(name):
    return OPERATOR.embedded_name(globals(), name)


def custom_kernel(data):
    return OPERATOR(data)


{footer}
'''


def operator_file(kernel: str, ref: ProblemRef, verdict: Verdict | None) -> tuple[str, list[str]]:
    """The file for a kernel that imports nothing of ours, and the problem's data files that it may read."""
    script, parsed, is_model = entry_script(ref), _parsed(kernel), ref.kind == "kernelbench"
    record = _interface(script, parsed, ref) | checked(verdict)
    if is_model:
        sources = {"kernel": kernel, "reference": drop_in.module_with(script, ["Model", "get_init_inputs"])}
    else:
        sources = {"kernel": kernel, "reference": small_file.reference_module(script)}
    files = _files_used(ref, list(sources.values()))
    read_later = [name.removesuffix(BINARY) for name in files if not name.endswith(".py")]
    files = {name: text for name, text in files.items() if name.endswith(".py")}
    if "redraw" in record:
        roots = ["Model", "get_init_inputs", "get_inputs"] if is_model else ["reference", "generate_input"]
        sources["generator"] = drop_in.module_with(script, [*roots, "SHAPES", "TEST_SHAPES"])
        files |= _files_used(ref, [sources["generator"]])

    digest = hashlib.sha256(repr((record, sources, files)).encode()).hexdigest()[:10]
    record = {"operator": f"{re.sub(r'[^A-Za-z0-9]+|^(?=[0-9])', '_', record['name'])[:60]}_{digest}", **record}
    listed = "".join(f"{name!r}: {literal(t) if name.endswith('.py') else repr(t)},\n" for name, t in files.items())
    blocks = [f"{name.upper()} = {literal(text)}" for name, text in sources.items()]
    modules = ["sandbox.signature", "trees", "embedded", "record", "gradients", "repeats"]
    modules += ["constants"] * bool(record["constants"]) + ["guards", "library"]
    modules += ["own_backward"] * bool(record["gradients"]) + ["model"] * is_model + ["redraw"] * ("redraw" in record)
    text = _FILE.format(
        record=_shown(record),
        sources="\n\n".join([*blocks, f"FILES = {{{listed}}}  # the problem's other files, as far as they are used"]),
        runtime=textwrap.indent(_joined([*modules, "exported"], record["name"]), "    "),
        table=", ".join(f'"{name}": {name.upper()}' for name in sources),
        problem=drop_in.PROBLEM,
        footer=export_footer(ref, parsed.text).strip("\n"),
    )
    return text, read_later


def _parsed(kernel: str) -> Script:
    """A step that did not compile can be exported too."""
    return Script("the kernel", kernel if rewriting.parse(kernel) else "")


def _interface(script: Script, kernel: Script, ref: ProblemRef) -> dict[str, Any]:
    is_model = ref.kind == "kernelbench"
    return {
        "name": "ModelNew" if is_model else small_file.function_name(script),
        "is_model": is_model,
        "arguments": [] if is_model else small_file.parameters(script),
        "outputs": [] if is_model else small_file.outputs(script),
        "constants": small_file.constants(script) if kernel.defines("prepare") and not is_model else [],
        "gradients": [] if is_model else small_file.gradients(script),
        "kernel_names": " ".join(sorted({name for each in kernel.statements for name in names_bound(each)})),
    }


def _files_used(ref: ProblemRef, texts: list[str]) -> dict[str, str]:
    """The problem's files that `texts` import or name, directly or through each other."""
    found: dict[str, str] = {}
    others = {checked_name(name): text for name, text in ref.files.items() if name != ref.entry}
    while texts:
        text = texts.pop()
        imported = {name.partition(".")[0] for name in _parsed(text).imports()}
        for name in [name for name in others if name not in found]:
            if name.endswith(".py") and name.removesuffix(".py").partition("/")[0] in imported:
                texts.append(others[name])
                found[name] = others[name]
            elif not name.endswith(".py") and Path(name.removesuffix(BINARY)).name in text:
                found[name] = others[name]
    return found


def literal(text: str) -> str:
    """`text` as a Python string, which reads as it was written if any form of quotes allows that."""
    for quotes in ("'''", '"""'):
        if quotes not in text and "\r" not in text and "\0" not in text and text.endswith("\n"):
            return f"r{quotes}\n{text}{quotes}"
    escaped = text.replace("\\", "\\\\").replace("'''", "\\'\\'\\'").replace("\r", "\\r").replace("\0", "\\x00")
    return f"'''\\\n{escaped}" + ("" if text.endswith("\n") else "\n") + "'''"


def _shown(record: dict[str, Any]) -> str:
    lines = []
    for key, value in record.items():
        opening = f"    {key!r}: "
        shown = pprint.pformat(value, width=119 - len(opening), sort_dicts=False)
        lines.append(opening + shown.replace("\n", "\n" + " " * len(opening)) + ",\n")
    return "{\n" + "".join(lines) + "}"


def _joined(names: list[str], function: str) -> str:
    """The runtime's modules as one: all their imports first, and then each with its docstring as a comment."""
    whole, members, absent, parts = set[str](), defaultdict[str, set[str]](set), set[str](), []
    if hasattr(builtins, function):  # the user's function hides it from the rest of the file
        members["builtins"].add(function)
    for name in names:
        text = (_SIGNATURE if name == "sandbox.signature" else _RUNTIME / f"{name}.py").read_text(encoding="utf-8")
        module = parse(text)
        imports = [node for node in module.body if isinstance(node, ast.Import | ast.ImportFrom)]
        for node in imports:
            if isinstance(node, ast.Import):
                whole |= names_bound(node)
            elif node.module not in names:
                (absent if node.level else members[str(node.module)]).update(names_bound(node))
        heading = "\n".join(f"# {line}".rstrip() for line in (ast.get_docstring(module) or "").split("\n"))
        body = "\n".join(text.split("\n")[imports[-1].end_lineno :]).strip().replace("\n\n\n", "\n\n")
        parts.append(f"# {'-' * 114}\n{heading}\n\n{body}")
    lines = [f"import {module}" for module in sorted(whole)]
    lines += [f"from {module} import {', '.join(sorted(members[module]))}" for module in sorted(members)]
    lines += [f"\n{' = '.join(sorted(absent))} = None  # not needed for this kernel"] * bool(absent)
    return "\n\n".join(["\n".join(lines), *parts])
