"""The sizes at which a module is known to run the very code of its problem.

A problem is a trace: branches are taken, and integers are formulas that fit a few shapes. So the module and the trace
both run once on symbolic sizes. What either has to assume, and what makes their integers equal, is the condition.
"""

import contextlib
import copy
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

from sandbox.models.listing import CallListing, needed, seen_in
from sandbox.models.recording import Recording, SeenTensor, signature_of
from sandbox.models.sizes import Column, formula
from sandbox.models.swap import place
from sandbox.runner.model_step import reachable


def condition(
    listings: Sequence[CallListing], sizes: Mapping[str, Column], reference: Callable[..., Any], given: dict[str, Any]
) -> str:
    """Python in terms of `sizes`, or nothing if that cannot be told. `given` are the arguments of the first listing."""
    found, may_be_one = [], [name for name, column in sizes.items() if 1 in column]  # torch takes a 1 for a constant
    logging.disable(logging.ERROR)  # torch logs each call that fails on fake tensors
    try:
        for count in range(min(len(may_be_one) + 1, len(sizes))):
            for ones in itertools.combinations(may_be_one, count):
                with contextlib.suppress(Exception), torch.no_grad():
                    found.append(_condition(listings, sizes, ones, reference, given))
    finally:
        logging.disable(logging.NOTSET)
    return " or ".join(filter(None, found))


def _condition(
    listings: Sequence[CallListing],
    sizes: Mapping[str, Column],
    ones: Sequence[str],
    reference: Callable[..., Any],
    given: dict[str, Any],
) -> str:
    first, shape_env = listings[0], ShapeEnv()
    mode, symbols = FakeTensorMode(shape_env=shape_env), dict[str, Any]()
    for name in (name for name in sizes if name not in ones):
        hint = sizes[name][0] if sizes[name][0] > 1 else max(sizes[name])
        symbol = shape_env.create_symbol(hint, ConstantSource(name), DimDynamic.DYNAMIC)
        symbols[name] = shape_env.create_symintnode(symbol, hint=hint)
    names = {symbol.node.expr: type(symbol.node.expr)(name, integer=True) for name, symbol in symbols.items()}
    scope = {"self": first.call.module, "given": given}
    shapes = {}
    for at, each in enumerate(first.inputs):
        columns = zip(*(listing.inputs[at].tensor.shape for listing in listings), strict=True)
        shapes[id(eval(place(each.route), scope))] = [
            eval(str(formula(c, sizes)), symbols | dict.fromkeys(ones, 1)) for c in columns
        ]
    tensors = {id(t): t for _, t in reachable(scope) if isinstance(t, torch.Tensor)}
    facts = {key: (shapes.get(key, t.shape), t.dtype, t.device) for key, t in tensors.items()}
    with mode:
        fakes = {key: torch.empty(shape, dtype=dtype, device=device) for key, (shape, dtype, device) in facts.items()}
    scope = copy.deepcopy(scope, dict(fakes))
    module: Any = scope["self"]
    named: Any = scope["given"]
    data = [eval(place(each.route), scope) for each in first.inputs]
    further = [f"argument{at}" for at in range(len(named) + 1) if f"argument{at}" in named]
    arguments = [named.pop(name) for name in [*signature_of(module)[0], *further]] if further else []
    with torch.autocast(data[0].device.type, first.call.autocast, enabled=bool(first.call.autocast)):
        own = _made(lambda: module.forward(*arguments, **named), data, mode)
        traced = _made(lambda: reference(*data), data, mode)
    if own != traced:  # comparing symbolic integers adds to the guards
        return ""
    guards = [PythonPrinter().doprint(guard.expr.xreplace(names)) for guard in shape_env.guards]
    text = " and ".join(
        [
            *(f"{name} {'==' if name in ones else '>'} 1" for name in sizes),
            *(f"({guard})" for guard in dict.fromkeys(guards)),
        ]
    )
    return (
        text if {*compile(text, "", "eval").co_names} <= {*sizes, "min", "max", "abs", "math", "floor", "ceil"} else ""
    )


class _AnyBackend(torch.overrides.TorchFunctionMode):
    """A convolution chooses its backend by the sizes, which changes nothing of what it computes."""

    def __init__(self, mode: FakeTensorMode) -> None:
        self._shape_env: Any = mode.shape_env

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        chooses = getattr(func, "__name__", "").startswith("conv")
        with self._shape_env.suppress_guards() if chooses else contextlib.nullcontext():
            return func(*args, **kwargs or {})


def _made(function: Callable[[], Any], data: list[torch.Tensor], mode: FakeTensorMode) -> list[Any]:
    """The torch calls on which the result of `function` depends. A tensor is given by where it came from."""

    class Caller(torch.nn.Module):
        def forward(self, data: list[torch.Tensor]) -> Any:
            with mode, enable_python_dispatcher(), _AnyBackend(mode):
                return function()

    recording = Recording(caller := Caller(), data[0].device, lambda: caller(data))
    call, found = recording.outermost[0], list[Any]()
    origins: dict[int, Any] = {call.given["data", at].number: at for at in range(len(data))}
    for each in needed(recording.torch_calls, seen_in(call.result))[0]:
        name, given = getattr(each.function, "__name__", ""), list(_values((each.arguments, each.named), origins))
        is_idle = "dropout" in name and (each.named.get("training") is False or each.named.get("p") == 0)
        if each.results and (is_idle or name == "detach"):  # a trace lacks the first, and has the other for no_grad
            origins[each.results.number] = origins.get(each.arguments[0].number)
        else:
            origins |= {tensor.number: (len(found), at) for at, tensor in enumerate(seen_in(each.results))}
            found.append((name, given))
    made = (origins.get(tensor.number) for tensor in seen_in(call.result))
    return [*found, *dict.fromkeys(origin for origin in made if isinstance(origin, tuple))]


def _values(value: Any, origins: Mapping[int, Any]) -> Iterator[Any]:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _values(item, origins)
    elif isinstance(value, SeenTensor):
        yield SeenTensor, origins.get(value.number)
    else:
        yield str(value).partition(":")[0] if isinstance(value, torch.device | str) else value
