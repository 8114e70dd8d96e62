"""Reading a Python file without running it."""

import ast
from collections.abc import Iterable
from typing import Any

from problems.parsing import parse
from problems.spec import ProblemError

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def names_used(node: ast.AST) -> set[str]:
    return {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}


def names_bound(statement: ast.stmt) -> set[str]:
    """The module-level names that a statement defines, imports or assigns into."""
    if isinstance(statement, _DEFINITIONS):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name.split(".")[0] for alias in statement.names}
    if isinstance(statement, ast.Assign):
        return {name for target in statement.targets for name in names_used(target)}
    if isinstance(statement, ast.AnnAssign | ast.AugAssign):
        return names_used(statement.target)
    inner = (child for child in ast.walk(statement) if isinstance(child, ast.stmt) and child is not statement)
    return {name for child in inner for name in names_bound(child)}


def returned_values(node: ast.AST) -> list[ast.expr]:
    """What a function's own `return` statements give, other than None."""
    if isinstance(node, ast.Return):
        return [node.value] if node.value and ast.unparse(node.value) != "None" else []
    own = (child for child in ast.iter_child_nodes(node) if not isinstance(child, _DEFINITIONS))
    return [value for child in own for value in returned_values(child)]


def _is_main_block(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__" in names_used(statement.test)


def _is_future(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ImportFrom) and statement.module == "__future__"


class Script:
    """A parsed file."""

    def __init__(self, name: str, text: str) -> None:
        self.name, self.text = name, text
        try:
            self.tree = parse(text, name)
        except SyntaxError as error:
            raise ProblemError(f"{name}, line {error.lineno}: {error.msg}") from None
        except (RecursionError, MemoryError):
            raise ProblemError(f"{name} is nested too deeply to be read") from None
        self.statements = [statement for statement in self.tree.body if not _is_main_block(statement)]

    def defines(self, name: str) -> bool:
        return any(name in names_bound(statement) for statement in self.statements)

    def definition(self, name: str) -> ast.stmt | None:
        """The last statement that binds `name`."""
        return next((statement for statement in reversed(self.statements) if name in names_bound(statement)), None)

    def value(self, name: str) -> ast.expr | None:
        """What is last assigned to `name`, also as one of several in `A, B = 1, 2`."""
        match statement := self.definition(name):
            case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
                return dict(zip(map(ast.unparse, targets), values, strict=False)).get(name)
        return getattr(statement, "value", None)

    def literal(self, name: str, default: Any) -> Any:
        """The value of a module-level constant."""
        statement = self.definition(name)
        if statement is None:
            return default
        try:
            return ast.literal_eval(self.value(name) or "")
        except (ValueError, TypeError, SyntaxError):
            raise ProblemError(f"{self.name}, line {statement.lineno}: write {name} out as a plain literal") from None

    def imports(self) -> set[str]:
        """The dotted name of everything that the file may import, at any depth."""
        found = set()
        for node in (node for statement in self.statements for node in ast.walk(statement)):
            if isinstance(node, ast.Import):
                found |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                package = self.name.split("/")[: -node.level] if node.level else []
                base = [*package, *filter(None, [node.module])]
                found |= {".".join([*base, alias.name]) for alias in node.names}
        return found

    def needed_by(self, names: Iterable[str]) -> list[ast.stmt]:
        """The statements that `names` depend on, in order, with every star import and every call made for effect."""
        wanted, kept = {*names, "*"}, set()
        while True:
            more = [s for s in self.statements if s not in kept and (names_bound(s) & wanted or _acts_on(s, wanted))]
            if not more:
                return [statement for statement in self.statements if statement in kept]
            kept.update(more)
            wanted.update(*map(names_used, more))

    def future_imports(self) -> list[ast.stmt]:
        return [statement for statement in self.statements if _is_future(statement)]

    def source(self, statements: Iterable[ast.stmt], *, as_written: bool = True) -> str:
        """The statements, spaced as a module. Those that have been changed cannot be given as written."""
        text, previous = "", None
        for statement in statements:
            if previous is not None:
                apart = isinstance(statement, _DEFINITIONS) or isinstance(previous, _DEFINITIONS)
                text += "\n" * (3 if apart else 1 + (statement.lineno > (previous.end_lineno or 0) + 1))
            written = ast.get_source_segment(self.text, statement) if as_written else None
            decorators = "".join(f"@{ast.unparse(each)}\n" for each in getattr(statement, "decorator_list", ()))
            text += decorators + written if written else ast.unparse(statement)
            previous = statement
        return text

    def takes_gradients(self, roots: Iterable[str]) -> bool:
        """Whether the code that `roots` depend on runs a backward pass, and so needs autograd to be on."""
        nodes = (node for statement in self.needed_by(roots) for node in ast.walk(statement))
        called = (ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call))
        return any(name.split(".")[-1] in ("backward", "grad", "requires_grad_") for name in called)

    def refuse_unsupported(self, roots: Iterable[str], *, allows_backward: bool = False) -> None:
        """Raise if the code that `roots` depend on uses several GPUs, or a backward pass where none may be."""
        for node in (node for statement in self.needed_by(roots) for node in ast.walk(statement)):
            if isinstance(node, ast.Import | ast.ImportFrom | ast.Attribute):
                text, where = ast.unparse(node), f"{self.name}, line {node.lineno}"
                if "torch.distributed" in text.replace(" import ", ".") or text.endswith("DataParallel"):
                    raise ProblemError(f"{where}: problems on several GPUs are not supported")
                if not allows_backward and text.endswith((".backward", "autograd.grad")):
                    raise ProblemError(
                        f"{where}: backward passes are not supported in this format. Write it as a file of your own"
                    )


def _acts_on(statement: ast.stmt, names: set[str]) -> bool:
    """Whether this is a bare method call on one of `names`, such as `TABLE.update(...)`."""
    if not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)):
        return False
    function = statement.value.func
    return isinstance(function, ast.Attribute) and bool(names_used(function) & names - {"torch"})
