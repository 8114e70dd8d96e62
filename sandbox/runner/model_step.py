"""One step of a whole model, and the tensors that it leaves. The judge and its runners share this code."""

import base64
import enum
import io
import pickle
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from . import tree

Route = tuple[Any, ...]  # keys and indices; an attribute is its name after a dot
_DEEPEST = 12
_LEAVES = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, types.ModuleType, enum.Enum)
_MODULE_PLUMBING = frozenset(vars(torch.nn.Module()))


def _members(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, torch.nn.Module):
        own = {name: item for name, item in vars(value).items() if name not in _MODULE_PLUMBING}
        return [(f".{n}", item) for n, item in {**value._parameters, **value._buffers, **value._modules, **own}.items()]
    if isinstance(value, tuple | list):
        return list(enumerate(value))
    if isinstance(value, dict):
        return [(key, item) for key, item in value.items() if type(key) in (int, str) and str(key)[:1] != "."]
    if isinstance(value, _LEAVES) or callable(value):
        return []
    return [(f".{name}", item) for name, item in getattr(value, "__dict__", {}).items()]


def reachable(value: Any, route: Route = (), above: tuple[int, ...] = ()) -> Iterator[tuple[Route, Any]]:
    """`value` and all that it holds, parents first: the items of containers, and the attributes of other objects."""
    yield route, value
    if len(route) < _DEEPEST and id(value) not in above:
        for key, item in _members(value):
            yield from reachable(item, (*route, key), (*above, id(value)))


def spelled(route: Route) -> str:
    """A route as Python."""
    return "".join(key if str(key)[:1] == "." else f"[{key!r}]" for key in route)


def tensors_at(value: Any) -> dict[str, torch.Tensor]:
    return {spelled(route): item for route, item in reachable(value) if isinstance(item, torch.Tensor)}


def run_step(run: Callable[..., Any] | None, model: Any, inputs: Any, *, training: bool) -> Any:
    """`run(model, *inputs)`, or else `model(*inputs)`. A dict of inputs is passed by name."""
    arguments, named = ((), inputs) if isinstance(inputs, dict) else (inputs, {})
    if training:
        model.zero_grad()
    with torch.set_grad_enabled(training):
        return run(model, *arguments, **named) if run else model(*arguments, **named)


def freeze(value: Any) -> tuple[str, list[torch.Tensor]]:
    """Any object as a pickle without its tensors, and those tensors. Only the judge makes one."""
    tensors: dict[int, tuple[int, torch.Tensor]] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> Any:
            if type(item) not in (torch.Tensor, torch.nn.Parameter) or item.layout != torch.strided:
                return None
            at, _ = tensors.setdefault(id(item), (len(tensors), item))
            return at, isinstance(item, torch.nn.Parameter), item.requires_grad

    Pickler(file := io.BytesIO()).dump(value)
    return base64.b64encode(file.getvalue()).decode(), [tensor for _, tensor in tensors.values()]


def thaw(text: str, tensors: Sequence[torch.Tensor]) -> Any:
    """Undo `freeze`, around the memory of `tensors`."""
    made: dict[int, torch.Tensor] = {}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: Any) -> torch.Tensor:
            at, is_parameter, tracked = key
            if at not in made:
                plain = tensors[at].detach().requires_grad_() if tracked else tensors[at]
                made[at] = torch.nn.Parameter(plain, tracked) if is_parameter else plain
            return made[at]

    return Unpickler(io.BytesIO(base64.b64decode(text))).load()


def step_outputs(
    result: Any, written: Sequence[torch.Tensor], trained: Mapping[str, torch.Tensor], weights: set[int], device: Any
) -> dict[str, torch.Tensor]:
    """All that a step leaves: its result, the tensors that it wrote, and gradients. `weights` are storages to skip."""
    found: dict[str, torch.Tensor] = {}
    numbers, listed = [], {id(tensor) for tensor in written}
    for route, item in reachable(result):
        if isinstance(item, np.ndarray) and item.dtype.kind in "biuf":
            found[f"output{spelled(route)}"] = torch.tensor(item, device=device)
        elif isinstance(item, torch.Tensor) and id(item) not in listed and storage_of(item) not in weights:
            found[f"output{spelled(route)}"] = item.detach().to(device)
        elif type(item) is float or (type(item) is int and all(str(key)[:1] != "." for key in route)):
            numbers.append(item)
    if numbers:
        found["the output's plain numbers"] = torch.tensor(numbers, device=device)
    for at, tensor in enumerate(written):  # a runner overwrites what it returns, so the model's own are copied
        found[f"written tensor {at}"] = tensor.detach().clone() if storage_of(tensor) in weights else tensor.detach()
    return found | {f"the gradient of {name}": each.grad for name, each in trained.items() if each.grad is not None}


def duplicate(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the very same strides, which `clone` gives only to a dense tensor. torch.compile guards on them."""
    span = tree.span(tensor.shape, tensor.stride())
    memory = tensor.detach().as_strided((span,), (1,)).clone().untyped_storage()
    return tensor.new_empty(0).set_(memory, 0, tensor.shape, tensor.stride())


def storage_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata
