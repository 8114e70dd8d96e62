"""What one block of code is: a whole kernel file, or a part of one, and then what it lacks."""

import ast
import builtins
import re
import symtable
import textwrap
import warnings
from dataclasses import dataclass

from agent.reply.pasting import plain_cuda, plain_python, plain_spaces
from problems.parsing import parsed
from problems.spec import Source

PYTHON_ENTRY = re.compile(
    r"^(?:def custom_kernel\s*\(|class custom_kernel\b|custom_kernel *(?::[^=\n]+)?=|from .+ as custom_kernel\b)",
    re.MULTILINE,
)
CUDA_START = re.compile(r"^(?:# ?(?:include|define|pragma)\b|__global__ |template ?<)", re.MULTILINE)
C_COMMENTS = re.compile(r"/\*.*?(?:\*/|\Z)|//[^\n]*", re.DOTALL)

_PYTHON_START = re.compile(r"^(?:import \w|from [\w.]+ import |def \w+\(|@\w)", re.MULTILINE)
_IMPORT = re.compile(r"^ *(?:import \w|from [\w.]+ import |# ?include\b)", re.MULTILINE)
_HEADERS = "#include"  # stands among a CUDA block's names for whatever headers declare
_C_FUNCTION = re.compile(r"\b(\w+)\s*\([^;{}()]{0,2000}\)\s*\{")
_C_CONSTANT = re.compile(r"^(?:# ?define|struct|using) +(\w+)|^(?:static )?const\w* [^=\n(]{0,80}\b(\w+) =", re.M)
_C_LAUNCH = re.compile(r"\b(\w+)(?:<[^<>;]{0,200}>)? ?<<<")
_GIVEN = {*dir(builtins), "__file__", "__builtins__", "__annotations__"}
_DOTS = r"(?:\.\.\.|…)"
_COMMENT = r"(?:\#|//)[ (\[]*"
_THE_REST = r"(?:rest|remainder)\ of\ (?:the\ )?(?:code|file|kernel|function)\b"
_LEFT_OUT = re.compile(
    rf"""^[ \t]*(?:
        {_DOTS}[ \t]*(?:(?:\#|//).*)?$
      | {_COMMENT}{_DOTS}(?:[ )\]]*$|.*\b(?:unchanged|as\ before|same\ as|existing|omitted|{_THE_REST}))
      | {_COMMENT}(?:the\ )?{_THE_REST}.*\b(?:unchanged|same)
    )""",
    re.VERBOSE | re.MULTILINE | re.IGNORECASE,
)


@dataclass(frozen=True)
class Piece:
    source: Source
    has_entry: bool  # it defines the function that the harness calls
    parses: bool = True
    is_unfinished: bool = False  # it stops before that function returns
    defines: frozenset[str] = frozenset()  # names, at its top level
    needs: frozenset[str] = frozenset()  # names that it uses, and that only another piece could define
    lines: tuple[str, ...] = ()  # what it does, without comments and layout
    gaps: frozenset[str] = frozenset()  # lines that stand for code left out

    @property
    def has_imports(self) -> bool:
        return bool(_IMPORT.search(self.source.code))


def read_piece(code: str, cu_entry: str) -> Piece:
    spaced = plain_spaces(code)
    if spaced[:1] in " \t":
        code, spaced = textwrap.dedent(code), textwrap.dedent(spaced)
    python = plain_python(code)
    if (tree := parsed(python)) is not None:
        return _python_piece(python, tree)
    if not (PYTHON_ENTRY.search(python) or _PYTHON_START.search(python)) and ("{" in code or CUDA_START.search(spaced)):
        return _cuda_piece(plain_cuda(code), cu_entry)
    has_entry = bool(PYTHON_ENTRY.search(python))  # a syntax error is for the judge to report, with its line
    return Piece(Source(code=python), has_entry, False, True, lines=_lines(python), gaps=_gaps(python))


def defines_host(code: str, entry: str) -> bool:
    return bool(re.search(rf"\b{re.escape(entry)}\s*\([^;{{}}]{{0,2000}}\)\s*\{{", C_COMMENTS.sub("", code)))


def binds_entry(module: ast.Module) -> bool:
    """Whether the module's top level defines `custom_kernel`, as more than a signature."""
    nodes: list[ast.AST] = [module]
    while nodes:
        match node := nodes.pop():
            case ast.FunctionDef(body=[ast.Expr(ast.Constant(value))]) if value is Ellipsis:
                pass
            case ast.FunctionDef("custom_kernel") | ast.ClassDef("custom_kernel"):
                return True
            case ast.Name("custom_kernel", ast.Store()) | ast.alias(asname="custom_kernel"):
                return True
            case _ if not isinstance(node, ast.FunctionDef | ast.ClassDef):
                nodes += ast.iter_child_nodes(node)
    return False


def _python_piece(code: str, tree: ast.Module) -> Piece:
    defines, needs = _global_names(code)
    last = tree.body[-1] if tree.body else None
    is_unfinished = isinstance(last, ast.FunctionDef) and not isinstance(last.body[-1], ast.Return)
    strings = [node for node in ast.walk(tree) if isinstance(node, ast.Expr) and _is_text(node.value)]
    docstrings = {at for node in strings for at in range(node.lineno, (node.end_lineno or 0) + 1)}
    bare = "\n".join(line for at, line in enumerate(code.split("\n"), 1) if at not in docstrings)
    return Piece(Source(code=code), binds_entry(tree), True, is_unfinished, defines, needs, _lines(bare), _gaps(bare))


def _is_text(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def _global_names(code: str) -> tuple[frozenset[str], frozenset[str]]:
    """The global names that `code` sets, and those that it only reads."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tables = [symtable.symtable(code, "kernel", "exec")]
    except (SyntaxError, RecursionError):
        return frozenset(), frozenset()
    written, read = set[str](), set[str]()
    for table in tables:
        tables += table.get_children()
        for symbol in table.get_symbols():
            if table is tables[0] or (symbol.is_global() and (symbol.is_declared_global() or not symbol.is_local())):
                (written if symbol.is_assigned() or symbol.is_imported() else read).add(symbol.get_name())
    imports_all = re.search(r"^from \S+ import \*", code, re.MULTILINE)
    return frozenset(written), frozenset(() if imports_all else read - written - _GIVEN)


def _cuda_piece(code: str, entry: str) -> Piece:
    bare = C_COMMENTS.sub("", code)
    defines = set(_C_FUNCTION.findall(bare)) - {"if", "while", "switch"}
    defines |= {macro or constant for macro, constant in _C_CONSTANT.findall(bare)}
    defines |= {_HEADERS} if _IMPORT.search(bare) else set()
    stands_alone = _HEADERS in defines and set(_C_LAUNCH.findall(bare)) <= defines
    needs = set() if stands_alone else {_HEADERS, *re.findall(r"\w+", bare)} - defines
    is_open = bare.count("{") > bare.count("}")
    source, names = Source(code=code, suffix=".cu"), (frozenset(defines), frozenset(needs))
    return Piece(source, defines_host(code, entry), not is_open, is_open, *names, _lines(bare), _gaps(code))


def _lines(code: str) -> tuple[str, ...]:
    lines = (re.sub(r"(?:^|\s)#(?: [^\"']*)?$|^\s*# .*", "", line).rstrip() for line in code.split("\n"))
    return tuple(line for line in lines if line)


def _gaps(code: str) -> frozenset[str]:
    return frozenset(gap[0].strip() for gap in _LEFT_OUT.finditer(code))
