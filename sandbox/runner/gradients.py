"""A kernel's forward and backward pass as one call."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from . import tree

Function = Callable[[Any], Any]


def with_gradients(
    forward: Function, positions: Mapping[str, int], between: Callable[[], None], *, interleaves: bool = False
) -> Function:
    """The last item of `data` is the upstream gradient of each output, which the kernel meets only through autograd.

    With `interleaves`, another forward pass comes before the backward pass, as the next layer's does in a model.
    """

    def call(data: Any) -> dict[str, Any]:
        *arguments, upstream = data
        for at in positions.values():
            arguments[at] = tree.mapped(arguments[at], lambda _, leaf: _tracked(leaf))
        inputs = {f"grad {name}": arguments[at] for name, at in positions.items()}
        wanted = {path: leaf for path, leaf in tree.leaves(inputs) if _is_float(leaf)}
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            result = forward(tuple(arguments))
            between()
            if interleaves:
                forward(tree.mapped(tuple(arguments), lambda _, leaf: _other(leaf, wanted.values())))
            seeds = dict(tree.leaves(upstream))
            pairs = [(leaf, seeds.get(path)) for path, leaf in tree.leaves(result) if _is_float(leaf)]
            pairs = [(out, seed) for out, seed in pairs if out.requires_grad and _fits(seed, out)]
            found = dict.fromkeys(wanted)
            if pairs:
                outputs, given = zip(*pairs, strict=True)
                gradients = torch.autograd.grad(outputs, list(wanted.values()), given, allow_unused=True)
                found = dict(zip(wanted, gradients, strict=True))
        return {"return": result, **tree.mapped(inputs, lambda path, _: found.get(path))}

    return call


def one_by_one(forward: Function, positions: Mapping[str, int]) -> Function:
    """The same output, put together from a call with no gradient and a call for each one alone."""

    def call(data: Any) -> dict[str, Any]:
        *arguments, upstream = data
        with torch.no_grad():
            found = {"return": forward(tuple(arguments))}
        for name, at in positions.items():
            spare = tree.mapped(upstream, lambda _, leaf: leaf.clone() if _is_float(leaf) else leaf)
            found = with_gradients(forward, {name: at}, lambda: None)((*arguments, spare)) | found
        return found

    return call


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and (leaf.is_floating_point() or leaf.is_complex())


def _tracked(leaf: Any) -> Any:
    return leaf.detach().requires_grad_() if _is_float(leaf) else leaf


def _other(leaf: Any, wanted: Iterable[torch.Tensor]) -> Any:
    """A copy in the same layout, which is halved if its gradient is wanted."""
    if not isinstance(leaf, torch.Tensor) or leaf.layout != torch.strided:
        return leaf
    memory = leaf.detach().as_strided((tree.span(leaf.shape, leaf.stride()),), (1,))
    is_wanted = any(leaf is each for each in wanted)
    return (memory / 2 if is_wanted else memory.clone()).as_strided(leaf.shape, leaf.stride()).requires_grad_(is_wanted)


def _fits(seed: Any, output: torch.Tensor) -> bool:
    """An output of the wrong shape is left for the judge to describe."""
    return isinstance(seed, torch.Tensor) and seed.shape == output.shape
