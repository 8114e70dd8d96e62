"""A kernel file as one text, with the files beside it that it reads: its CUDA, and the kernel that it falls back to.

Each is asked for by one line of plain Python, which also works where the file lies.
"""

import ast
import re
import textwrap
from functools import lru_cache
from pathlib import Path

from problems.parsing import parse
from problems.spec import ProblemError
from problems.text import read_text

_READS_CUDA = 'SOURCE = Path(__file__).with_suffix(".cu").read_text()'
_READS_FALLBACK = re.compile(
    r'^fallback = run_path\(str\(Path\(__file__\)\.with_name\("([\w.-]+\.py)"\)\)\)\["custom_kernel"\]$', re.MULTILINE
)
# In a function, the other file's names and TUNE table stay its own, and Triton can still read its source.
_FALLBACK = """\
import functools


@functools.cache
def load_fallback():  # {name}: nothing in it is imported or compiled until a call needs it
{body}
    return custom_kernel


def fallback(data):
    return load_fallback()(data)"""
_JOINED_FALLBACK = re.compile(r"^def load_fallback\(\):.*?^    return custom_kernel$", re.MULTILINE | re.DOTALL)


def joined(code: str, path: Path, callers: tuple[str, ...] = ()) -> str:
    """`code`, the text of `path`, with each line that reads a file beside it replaced by that file's text."""
    names = (*callers, path.name)

    def pasted(line: re.Match[str]) -> str:
        if line[1] in names:
            raise ProblemError(f"a kernel cannot fall back to itself: {' -> '.join([*names, line[1]])}")
        other = path.with_name(line[1])
        body = _with_global_imports(joined(read_text(other), other, names), other)
        return _FALLBACK.format(name=other.name, body=textwrap.indent(body.rstrip(), "    ") + "\n")

    own = _READS_FALLBACK.sub("", code)
    cuda = path.with_suffix(".cu")
    has_cuda = _READS_CUDA in own and cuda.is_file()
    if not has_cuda and own == code:
        return code
    rest = own.replace(_READS_CUDA, "") if has_cuda else own
    for module, name in (("pathlib", "Path"), ("runpy", "run_path")):
        if rest.count(name) == 1:  # only its import is left
            code = code.replace(f"from {module} import {name}\n", "")
    if has_cuda:
        code = code.replace(_READS_CUDA, f'SOURCE = r"""\n{cuda.read_text(encoding="utf-8")}"""')
    return _READS_FALLBACK.sub(pasted, code)


@lru_cache(maxsize=16)  # a ladder is read again for every reply
def _with_global_imports(code: str, path: Path) -> str:
    """Triton looks up a name that only an annotation uses, such as `tl` in `x: tl.tensor`, among the globals."""
    try:
        statements = parse(code).body
    except SyntaxError as error:
        raise ProblemError(f"the fallback {path} is not Python: {error.msg}") from None
    imports = [alias for node in statements if isinstance(node, ast.Import | ast.ImportFrom) for alias in node.names]
    names = sorted({alias.asname or alias.name.partition(".")[0] for alias in imports})
    return f"global {', '.join(names)}\n{code}" if names else code


def without_fallback(code: str) -> str:
    """A joined kernel, less the text of the one that it falls back to."""
    return _JOINED_FALLBACK.sub("", code)
