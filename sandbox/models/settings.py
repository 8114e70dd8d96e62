"""The settings that a module reads in a step, as tests: functions, lists, private values and the fields of a config.

Only those that are read count. Others, such as the path that a model was loaded from, may differ freely.
"""

import contextlib
import dataclasses
import enum
import functools
import inspect
import logging
import math
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from unittest import mock

import numpy as np
import torch

from sandbox.models.recording import CallKey, watching
from sandbox.runner.model_step import reachable

Reads = set[tuple[int, str]]  # the id of an object, and the name of an attribute
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType, type)
_PLUMBING = frozenset(dir(torch.nn.Module()))
_DEEPEST = 6


def function_text(function: Any) -> str:
    """What tells it from others, in any process. A lambda or a local function has no name of its own."""
    text = getattr(function, "__qualname__", "")
    if "<" in text and hasattr(function, "__code__"):
        held = [*function.__code__.co_consts, *(function.__defaults__ or ())]
        held += [cell.cell_contents for cell in function.__closure__ or ()]
        shown = [each if isinstance(each, int | float | str) else getattr(each, "__name__", None) for each in held]
        text += repr((function.__code__.co_names, [each for each in shown if each is not None]))
    return text


def numbers_text(value: Any) -> str:
    """A digest of NumPy's numbers, which torch.compile hands over as a tensor."""
    import zlib

    return str(zlib.crc32(repr(value.tolist() if hasattr(value, "tolist") else value).encode()))


def reads_in(model: torch.nn.Module, step: Callable[[], Any]) -> dict[tuple[CallKey, ...], Reads]:
    """What `step` reads of the model's objects, by the calls of modules that were open at the time."""
    found: dict[tuple[CallKey, ...], Reads] = defaultdict(set)
    open_calls: list[CallKey] = []

    def noting(read: Any) -> Any:
        def getattribute(self: Any, name: str) -> Any:
            found[tuple(open_calls)].add((id(self), name))
            return read(self, name)

        return getattribute

    held = (
        value for _, value in reachable(model) if not isinstance(value, (torch.Tensor, types.ModuleType, enum.Enum))
    )
    kinds = {type(value): type(value).__getattribute__ for value in held if hasattr(value, "__dict__")}
    with contextlib.ExitStack() as stack:
        for kind, read in kinds.items():
            with contextlib.suppress(TypeError):  # a built-in class
                stack.enter_context(mock.patch.object(kind, "__getattribute__", noting(read)))
        stack.enter_context(
            watching(model, lambda key, *_: open_calls.append(key), lambda _: open_calls.pop() and None)
        )
        step()
    return dict(found)


def tests(modules: Mapping[str, torch.nn.Module], reads: Iterable[Reads], *, plain: bool) -> list[str]:
    """`modules` has the Python that leads to each module. `plain` includes their own public numbers and strings."""
    names: dict[int, set[str]] = defaultdict(set)
    for owner, name in set[tuple[int, str]]().union(*reads):
        names[owner].add(name)
    for module in () if plain else modules.values():
        names[id(module)] -= {name for name, value in vars(module).items() if name[0] != "_" and is_plain(value)}
    return [test for at, module in modules.items() for test in _fields(at, module, names, 0)]


def is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))


def _fields(at: str, owner: Any, read: Mapping[int, set[str]], depth: int) -> Iterator[str]:
    own, is_module = getattr(owner, "__dict__", {}), isinstance(owner, torch.nn.Module)
    names = read.get(id(owner), set())
    if is_module:
        names = names - _PLUMBING - {*own["_parameters"], *own["_buffers"], *own["_modules"]}
    elif type(owner) is types.SimpleNamespace or callable(owner):  # their reads cannot be watched
        names = set(own)
    elif dataclasses.is_dataclass(owner) and not own:  # it has slots
        names = set(own := {field.name: getattr(owner, field.name, None) for field in dataclasses.fields(owner)})
    for name in sorted(name for name in names if not name.startswith("__")):
        value = own[name] if name in own else inspect.getattr_static(owner, name, None)
        is_computed = name not in own and (not is_plain(value) or getattr(owner, name, None) is not value)
        if not is_computed:  # what a property reads is among `names` itself
            yield from _same(f"getattr({at}, {name!r}, None)", value, read, depth + 1)
        elif is_module and isinstance(value, types.FunctionType | staticmethod):
            yield f"{name!r} not in {at}.__dict__"


def _same(at: str, value: Any, read: Mapping[int, set[str]], depth: int) -> Iterator[str]:
    """Each test stands alone, and raises for no value."""
    if isinstance(value, torch.Tensor | torch.nn.Module | types.ModuleType | logging.Logger) or depth > _DEEPEST:
        return
    if value is None:
        yield f"{at} is None"
    elif is_plain(value) or type(value) in (float, torch.dtype):
        text = f"float('{value}')" if type(value) is float and not is_plain(value) else repr(value)
        if value == value:
            yield f"not isinstance(value := {at}, torch.Tensor) and value == {text}"
    elif isinstance(value, np.generic | np.ndarray):
        yield f"not isinstance(value := {at}, torch.nn.Module) and numbers_text(value) == {numbers_text(value)!r}"
    elif isinstance(value, slice | range):
        for name in ("start", "stop", "step"):
            yield from _same(f"getattr({at}, {name!r}, None)", getattr(value, name), read, depth + 1)
    elif isinstance(value, enum.Enum):
        yield f"getattr({at}, 'name', None) == {value.name!r}"
    elif isinstance(value, tuple | list | dict):
        keys = [key for key in value if is_plain(key)] if isinstance(value, dict) else range(len(value))
        found = [f"isinstance({at}, {'dict' if isinstance(value, dict) else '(tuple, list)'})"]
        found += [f"len({at}) == {len(value)}", *(f"{key!r} in {at}" for key in keys if isinstance(value, dict))]
        yield " and ".join([*found, *(t for k in keys for t in _same(f"{at}[{k!r}]", value[k], read, depth + 1))])
    elif isinstance(value, functools.partial | types.MethodType):
        for name in ("func", "args", "keywords") if isinstance(value, functools.partial) else ("__func__",):
            yield from _same(f"getattr({at}, {name!r}, None)", getattr(value, name), read, depth + 1)
    elif isinstance(value, _FUNCTIONS):
        yield f"not isinstance(value := {at}, torch.nn.Module) and function_text(value) == {function_text(value)!r}"
    else:
        if callable(value):
            yield f"type({at}).__name__ == {type(value).__name__!r}"
        yield from _fields(at, value, read, depth)


def source(found: Iterable[str], parameter: str) -> str:
    """Defines `reads_alike`. It is code, since torch.compile would check before every step that a table is the same."""
    joined = "\n        and ".join(found) or "True"
    text = f"def reads_alike({parameter}):\n    return (\n        {joined}\n    )\n"
    for helper in (function_text, numbers_text):
        if f"{helper.__name__}(" in joined:
            definition = inspect.getsource(helper).replace(": Any", "")
            text = f"{definition}{helper.__name__}._dynamo_marked_constant = True\n{text}"
    return text
