"""A problem file with `GRADIENTS`, as an ordinary problem.

Its input ends in the upstream gradient of each output, and its output holds the gradients beside the result.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from problems.base import Case, Data
from problems.importers import small_file
from problems.importers.bundle import entry_script
from problems.importers.judged.families import UPSTREAM
from problems.importers.judged.imported import layout
from problems.importers.judged.small_file import SmallFile
from problems.importers.judged.tensors import floats_in, map_tensors
from problems.spec import ProblemError, ProblemRef


class TrainingFile(SmallFile):
    def __init__(self, ref: ProblemRef, device: torch.device) -> None:
        super().__init__(ref, device)
        script = entry_script(ref)
        self.gradients = {name: small_file.parameters(script).index(name) for name in small_file.gradients(script)}
        self._results: dict[str, Data] = {}  # by the case and its input's layout; tensors without values

    def draw(self, case: Case, seed: int, device: torch.device) -> Data:
        arguments = super().draw(case, seed, device)
        key = f"{case.params} {layout(arguments)}"  # packed inputs of one length may hold more or fewer sequences
        if key not in self._results:
            self._results[key] = _blueprint(self._forward(arguments))
        return (*arguments, tree_map(lambda like: like and like.drawn(device), self._results[key]))

    def compute(self, data: Data) -> Data:
        *arguments, upstream = data
        for at in self.gradients.values():
            arguments[at] = map_tensors(arguments[at], lambda each: each.detach().requires_grad_(bool(floats_in(each))))
        inputs = {f"grad {name}": arguments[at] for name, at in self.gradients.items()}
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            result = self._forward(arguments)
            pairs = zip(tree_leaves(result), tree_leaves(upstream), strict=True)
            used = [(out, seed.to(out.dtype)) for out, seed in pairs if seed is not None and out.requires_grad]
            wanted = floats_in(inputs)
            found: Sequence[Any] = [None] * len(wanted)
            if used and wanted:
                outputs, seeds = zip(*used, strict=True)
                found = torch.autograd.grad(outputs, wanted, seeds, allow_unused=True)
        by_input = dict(zip(map(id, wanted), found, strict=True))
        for name, at in self.gradients.items():
            if not floats_in(arguments[at]) or any(by_input[id(each)] is None for each in floats_in(arguments[at])):
                raise ProblemError(f"GRADIENTS names {name!r}, but autograd finds no gradient of the result by it")
        gradients = tree_map(lambda leaf: by_input.get(id(leaf)), inputs)
        return {"return": map_tensors(result, torch.Tensor.detach), **gradients}

    def output_arguments(self, data: Data) -> Sequence[torch.Tensor]:
        """A backward pass may write over its upstream gradient, as Liger's do."""
        return floats_in(data[-1])

    def argument_names(self) -> list[str]:
        return [*super().argument_names(), UPSTREAM]

    def _forward(self, arguments: Sequence[Any]) -> Data:
        return self.call_reference(dict(zip(super().argument_names(), arguments, strict=True)))


class _Upstream:
    """How to draw the upstream gradient of one output."""

    def __init__(self, output: torch.Tensor) -> None:
        self._shape, self._dtype = tuple(output.shape), output.dtype

    def drawn(self, device: torch.device) -> torch.Tensor:
        values = torch.randn(self._shape, dtype=self._dtype, device=device)
        return values + values.sgn() / 2 if values.numel() == 1 else values  # a loss's must not be nearly zero


def _blueprint(result: Any) -> Any:
    """In plain containers: a kernel cannot import a named tuple of the problem's."""
    if isinstance(result, tuple | list):
        return tuple(map(_blueprint, result))
    if isinstance(result, dict):
        return {key: _blueprint(item) for key, item in result.items()}
    return _Upstream(result) if floats_in(result) else None
