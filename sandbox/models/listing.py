"""One recorded call of a module as straight-line PyTorch. Each integer is left as a gap, since it may follow a size."""

import itertools
import keyword
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from sandbox.models.recording import ModuleCall, Recording, SeenObject, SeenTensor, TorchCall
from sandbox.runner.model_step import Route

_INTEGER = re.compile("\0(-?\\d+)\0")
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "matmul": "@", "__matmul__": "@"}
_RESERVED = {"torch", "F", "data", "device", "seed", "reference", "draw_mask", "float", "max", *keyword.kwlist}
_KEEPS_VALUES = {"view", "reshape", "flatten", "contiguous", "squeeze", "unsqueeze", "expand", "to", "long", "clone"}
_LONGEST_CHAIN = 80  # characters
_NAMESPACES = {"F": torch.nn.functional, "torch": torch, "torch._C._nn": torch._C._nn}


class NotExtractable(Exception):
    """The message completes the sentence "This part is no problem, because ..."."""


def gap(value: int) -> str:
    return f"\0{value}\0"


def outline(text: str) -> str:
    return _INTEGER.sub("\0", text)


def integers(text: str) -> list[int]:
    return [int(value) for value in _INTEGER.findall(text)]


def filled(text: str, values: Iterable[str]) -> str:
    remaining = iter(values)
    return _INTEGER.sub(lambda _: next(remaining), text)


def identifier(text: str) -> str:
    return re.sub(r"^(?=\d)", "layer_", re.sub(r"[^0-9A-Za-z]+", "_", text).strip("_")) or "value"


@dataclass(frozen=True)
class PartInput:
    name: str
    route: Route
    tensor: SeenTensor


def seen_in(value: Any) -> Iterator[SeenTensor]:
    if isinstance(value, SeenTensor):
        yield value
    elif isinstance(value, slice):
        yield from seen_in((value.start, value.stop, value.step))
    elif isinstance(value, tuple | list | dict | SeenObject):
        items = value.fields if isinstance(value, SeenObject) else value
        for item in items.values() if isinstance(items, dict) else items:
            yield from seen_in(item)


def needed(made: list[TorchCall], outputs: Iterable[SeenTensor]) -> tuple[list[TorchCall], set[int]]:
    """The calls that write or that lead to `outputs`, and the tensors that they take from elsewhere."""
    live, kept = {tensor.number for tensor in outputs}, []
    for each in reversed(made):
        results = {tensor.number for tensor in seen_in(each.results)}
        if not results or results & live:
            kept.append(each)
            live = live - results | {tensor.number for tensor in seen_in((each.arguments, each.named))}
    return kept[::-1], live


def _function_name(function: Any) -> str:
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        if not str(function).startswith("aten."):
            raise NotExtractable(f"it calls {function}, an operator from outside PyTorch")
        return f"torch.ops.{function}"
    short = getattr(function, "__name__", "")
    for prefix, namespace in _NAMESPACES.items():
        if getattr(namespace, short, None) is function:
            return f"{prefix}.{short}"
    if getattr(torch.Tensor, short, None) is function:
        return f"torch.Tensor.{short}"
    name = torch.overrides.resolve_name(function)
    if name is None or name.endswith("__set__"):
        raise NotExtractable(f"it calls {name or short}, which cannot be written as a function of PyTorch")
    return name.replace("torch.nn.functional.", "F.")


def _lookups(name: str, arguments: tuple[Any, ...]) -> list[tuple[SeenTensor, int]]:
    """The tensors that a call takes as indices, each with the size that it indexes."""
    match name, arguments:
        case "embedding", (SeenTensor() as index, SeenTensor() as table, *_):
            return [(index, table.shape[0])]
        case "cross_entropy" | "nll_loss", (SeenTensor() as scores, SeenTensor() as labels, *_):
            return [(labels, scores.shape[:2][-1])]
        case "index_copy_" | "index_select" | "gather", (SeenTensor() as whole, int(dim), SeenTensor() as index, *_):
            return [(index, whole.shape[dim])]
        case "__getitem__" | "__setitem__", (SeenTensor() as whole, index, *_):
            items = index if isinstance(index, tuple) else (index,)
            plain = itertools.takewhile(lambda item: item is not None and item is not Ellipsis, items)
            return [(item, size) for item, size in zip(plain, whole.shape, strict=False) if type(item) is SeenTensor]
    return []


class CallListing:
    """`body` computes `outputs` from `inputs`. Equal calls have equal `text`."""

    def __init__(self, recording: Recording, call: ModuleCall, device: str, reserved: Iterable[str]) -> None:
        self.call, self._device = call, device
        made = recording.torch_calls[call.start : call.end]
        if obstacle := next(filter(None, [*(each.obstacle for each in made), call.obstacle]), ""):
            raise NotExtractable(obstacle)
        self.routes: dict[int, Route] = {}  # the first route to each tensor that the call was given
        for route, value in call.given.items():
            if isinstance(value, SeenTensor):
                self.routes.setdefault(value.number, route)
        self.outputs = list({t.number: t for t in seen_in(call.result) if t.number not in self.routes}.values())
        self.torch_calls, taken = needed(made, self.outputs)
        if taken - self.routes.keys():
            raise NotExtractable("it uses a tensor that is not its own, nor an argument, nor made by PyTorch")
        self._taken, self._names = _RESERVED | set(reserved), dict[int, str]()
        self._uses = Counter(t.number for each in self.torch_calls for t in seen_in((each.arguments, each.named)))
        self._uses.update(tensor.number for tensor in self.outputs)
        self.inputs = self._inputs()
        self.trains = any(each.tracked for each in self.torch_calls) and any(t.requires_grad for t in self.outputs)
        self.written = [each.name for each in self.inputs if each.tensor.number in call.written]
        if self.trains and self.written:
            raise NotExtractable(f"it writes {self.written[0]} in place, which a problem with gradients may not")
        self.body = "\n".join(self._lines())
        described = (f"{i.name} {i.tensor.dtype} {' '.join(map(gap, i.tensor.shape))}" for i in self.inputs)
        self.text = "\n".join([*described, str(self.gradients), self.body])

    @property
    def gradients(self) -> list[str]:
        return [each.name for each in self.inputs if each.tensor.requires_grad and self.trains]

    def index_limit(self, tensor: SeenTensor) -> int | None:
        """How many values `tensor` may take, if they pick rows of an embedding, places in a cache, or classes."""
        reach = {tensor.number: 0}  # the tensors that hold its values, and the most that has been added to them
        ranges, limits = dict[int, int](), list[int]()  # the results of arange(n), with n - 1
        for each in self.torch_calls:
            name, given = getattr(each.function, "__name__", ""), each.arguments
            numbers = [value.number if isinstance(value, SeenTensor) else -1 for value in given]
            if name == "arange" and len(given) == 1 and type(given[0]) is int:
                ranges[each.results.number] = given[0] - 1
            elif name == "add" and len(given) == 2:
                for ours, other in (numbers, numbers[::-1]):
                    if ours in reach and other in ranges:
                        reach[each.results.number] = reach[ours] + ranges[other]
            elif name in _KEEPS_VALUES and numbers[0] in reach and isinstance(each.results, SeenTensor):
                reach[each.results.number] = reach[numbers[0]]
            else:
                limits += [size - reach[index.number] for index, size in _lookups(name, given) if index.number in reach]
        return min(limits, default=None)

    def _inputs(self) -> list[PartInput]:
        found = []
        for number, route in self.routes.items():
            if number in self._uses:
                tensor = self.call.given[route]
                if tensor.device != self._device:
                    raise NotExtractable("it takes a tensor that is sparse, quantized, a subclass or on another device")
                # A cache's index differs from layer to layer, and is left out so that the layers are equal.
                in_object = route[0] != "self" and any(str(key)[0] == "." for key in route)
                words = (route[0], route[-1]) if in_object else route[route[0] == "self" :]
                found.append(PartInput(self._name(tensor, "_".join(map(str, words))), route, tensor))
        if all(each.route[0] == "self" for each in found) or not self.torch_calls:
            raise NotExtractable("it computes nothing from its arguments")
        return found

    def _name(self, tensor: SeenTensor, wanted: str) -> str:
        stem = identifier(wanted)
        name = next(n for n in (stem, *(f"{stem}_{i}" for i in range(2, len(self._taken) + 3))) if n not in self._taken)
        self._taken.add(name)
        self._names[tensor.number] = name
        return name

    def _lines(self) -> Iterator[str]:
        own, chain, heading = self.call.key[0], "", ""
        outer = self.torch_calls[0].autocast
        for at, each in enumerate(self.torch_calls):
            if each.autocast and (at == 0 or self.torch_calls[at - 1].autocast != each.autocast):
                yield f"with torch.autocast({self.inputs[0].name}.device.type, {each.autocast}):"
            elif outer and not each.autocast and self.torch_calls[at - 1].autocast:
                yield f"with torch.autocast({self.inputs[0].name}.device.type, enabled=False):"
            outer = outer or each.autocast
            indent = "    " if outer else ""
            scope = each.scope.removeprefix(own).strip(".")
            is_layer = bool(scope) and not self._has_children(scope)
            if (around := scope.rpartition(".")[0] if is_layer else scope) != heading and not chain:
                yield f"{indent}# {(heading := around) or type(self.call.module).__name__}"
            text, word, is_atom = self._expression(each)
            if self.trains and not each.tracked and isinstance(each.results, SeenTensor):
                text, is_atom = f"({text}).detach()", True
            following = self.torch_calls[at + 1] if at + 1 < len(self.torch_calls) else None
            layer = scope.rpartition(".")[2]
            ends_layer = is_layer and not layer.isdigit() and (following is None or following.scope != each.scope)
            word = chain or (layer if ends_layer else word)  # a chain of methods is named after its first link
            if is_atom and len(outline(text)) < _LONGEST_CHAIN and following and self._continues(each, following):
                self._names[each.results.number], chain = text, word
                continue
            chain = ""
            if isinstance(each.results, list):
                names = [self._name(t, word) if isinstance(t, SeenTensor) else "_" for t in each.results]
                yield f"{indent}{', '.join(names)}{',' * (len(names) == 1)} = {text}"
            else:
                yield indent + (f"{self._name(each.results, word)} = {text}" if each.results else text)
        if self.outputs:
            yield f"return {', '.join(self._names[tensor.number] for tensor in self.outputs)}"

    def _has_children(self, scope: str) -> bool:
        try:
            return any(True for _ in self.call.module.get_submodule(scope).children())
        except AttributeError:  # a module that it shares with another part
            return False

    def _continues(self, each: TorchCall, following: TorchCall) -> bool:
        """Whether `following` is a method of the result of `each`, which nothing else uses."""
        name = _function_name(following.function)
        return (
            isinstance(each.results, SeenTensor)
            and self._uses[each.results.number] == 1
            and name.startswith("torch.Tensor.")
            and name.split(".")[2] not in _OPERATORS
            and following.results is not None
            and following.autocast == each.autocast
            and following.arguments[0].number == each.results.number
        )

    def _expression(self, each: TorchCall) -> tuple[str, str, bool]:
        """The call as Python, a word for its result, and whether a method may follow it without brackets."""
        name = _function_name(each.function)
        word = name.removesuffix(".__get__").removesuffix(".default").rpartition(".")[2]
        shown = [self._value(value) for value in each.arguments]
        named = [f"{key}={self._value(value)}" for key, value in each.named.items()]
        if not name.startswith("torch.Tensor."):
            return f"{name}({', '.join([*shown, *named])})", word, True
        if name.endswith(".__get__"):
            return f"{shown[0]}.{word}", word, True
        if word in _OPERATORS and len(shown) == 2 and not named:
            return f"{shown[0]} {_OPERATORS[word]} {shown[1]}", word, False
        if word in ("__getitem__", "__setitem__"):
            item = f"{shown[0]}[{self._index(each.arguments[1])}]"
            return (item, "part", True) if word == "__getitem__" else (f"{item} = {shown[2]}", "", False)
        return f"{shown[0]}.{word}({', '.join([*shown[1:], *named])})", word, True

    def _index(self, index: Any) -> str:
        if isinstance(index, tuple) and index:
            return ", ".join(map(self._index, index)) + "," * (len(index) == 1)
        if isinstance(index, slice):
            bounds = (index.start, index.stop, *([] if index.step is None else [index.step]))
            return ":".join("" if bound is None else self._value(bound) for bound in bounds)
        return self._value(index)

    def _value(self, value: Any) -> str:
        if isinstance(value, SeenTensor):
            return self._names[value.number]
        if isinstance(value, tuple | list):
            items = ", ".join(map(self._value, value))
            return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
        if isinstance(value, slice):
            return f"slice{self._value((value.start, value.stop, value.step))}"
        if isinstance(value, torch.device | str) and str(value).partition(":")[0] == self._device:
            return f"{self.inputs[0].name}.device"
        return "..." if value is Ellipsis else literal(value)


def literal(value: Any) -> str:
    if type(value) is int:
        return gap(value)
    if isinstance(value, float):
        return repr(float(value)) if math.isfinite(value) else f'float("{value}")'
    if value is None or type(value) in (bool, str, torch.dtype, torch.memory_format, torch.layout):
        return repr(value)
    raise NotExtractable(f"it passes on a {type(value).__name__}, which cannot be written down")
