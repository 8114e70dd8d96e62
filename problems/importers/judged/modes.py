"""Watching, and bending, the torch operations of a problem's own code."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from problems.base import Data
from problems.importers.judged.tensors import map_tensors, tensors_in

_WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}
PRODUCTS = {  # with the left factor's position
    **dict.fromkeys(["mm", "bmm", "mv", "dot", "_int_mm", "_scaled_mm"], 0),
    **dict.fromkeys(["addmm", "baddbmm", "addmv"], 1),
}
SELECTIONS = ("topk", "sort", "argmax", "argmin", "max", "min", "kthvalue", "median")
_SUMS = re.compile(r"sum|mean|norm|var|std|prod|loss|avg_pool|dist|trace")
_BY_VALUE = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_ALONG_A_DIMENSION = re.compile(r"softmax|cum")
_SPREADS = re.compile(r"(layer|group|batch)_norm|^(var|std)|sqrt")
_ROUNDED_INSIDE = re.compile(r"convolution|scaled_dot_product|softmax|^exp")
_BLANK = 113  # in an integer buffer; a float one holds NaN
_BLOCKING = 4  # a library's product sums mostly in sequence already, so a kernel has less to lose against it


class Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import the compiler, which takes seconds


def argument(func: Any, args: Any, kwargs: Any, name: str) -> Any:
    """An operator's argument by name. None if it has no such one."""
    for position, each in enumerate(func._schema.arguments):
        if each.name == name:
            return args[position] if position < len(args) else kwargs.get(name, each.default_value)
    return None


class Survey(Mode):
    """Estimates the arithmetic of the operations that run under it, and the length of their longest sum."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self.longest_sum = 1.0
        self.largest_tensor = self.largest_bytes = 0
        self.largest_scores = 0  # of a fused attention, which has to store them in float64
        self.draws_random = False
        self.sizes_by_value = False  # an operation could have taken a size from a tensor's values
        self._names: set[str] = set()
        self.norms_noise = False  # a group norm over so few values that little but their rounding is left

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.draws_random |= torch.Tag.nondeterministic_seeded in func.tags
        self.sizes_by_value |= not _BY_VALUE.isdisjoint(func.tags)
        given, made = tensors_in(args), [tensor for tensor in tensors_in(result) if tensor.numel()]
        if given and made and not func.is_view:
            self.largest_tensor = max(self.largest_tensor, made[0].numel())
            self.largest_bytes = max(self.largest_bytes, made[0].numel() * made[0].element_size())
            self._count(func, args, given[0], made)
        return result

    @property
    def only_normalises(self) -> bool:
        """Whether it takes a variance, and has no product or exponential, whose operands a kernel may round."""
        may_round = any(name in PRODUCTS or _ROUNDED_INSIDE.search(name) for name in self._names)
        return any(map(_SPREADS.search, self._names)) and not may_round

    def _count(self, func: Any, args: Any, first: torch.Tensor, made: list[torch.Tensor]) -> None:
        name, out = func.overloadpacket.__name__, made[0]
        self._names.add(name)
        self.norms_noise |= name == "native_group_norm" and first.numel() < 4 * made[-1].numel()
        if name in PRODUCTS:
            self._product(out, out.numel(), args[PRODUCTS[name]].shape[-1])
        elif name == "convolution":
            weight, is_transposed = args[1], args[6]
            self._product(out, (first if is_transposed else out).numel(), weight.numel() // len(weight))
        elif "scaled_dot_product" in name:
            self._product(out, first.numel() + out.numel(), args[1].shape[-2])
            self.largest_scores = max(self.largest_scores, first.numel() // first.shape[-1] * args[1].shape[-2])
        elif name.startswith("_fft_"):  # 5 N log2 N by convention, and half that for a real signal
            signal, per_point = (out if name == "_fft_c2r" else first), (5 if name == "_fft_c2c" else 2.5)
            self.flops += round(per_point * signal.numel() * sum(math.log2(signal.shape[at]) for at in args[1]))
        elif torch.Tag.pointwise in func.tags and name != "clone":
            self.flops += out.numel()
        elif _ALONG_A_DIMENSION.search(name) and first.dim():
            dimension = argument(func, args, {}, "dim")
            self.flops += first.numel()
            self.longest_sum = max(self.longest_sum, first.shape[-1 if dimension is None else dimension])
        elif _SUMS.search(name) and name != "normal_":
            self.flops += first.numel()
            self.longest_sum = max(self.longest_sum, first.numel() / min(tensor.numel() for tensor in made))

    def _product(self, out: torch.Tensor, sums: int, length: int) -> None:
        self.flops += 2 * sums * length
        self.longest_sum = max(self.longest_sum, length / _BLOCKING)


def widened(tree: Data) -> Data:
    return map_tensors(tree, lambda tensor: tensor.to(_WIDER.get(tensor.dtype, tensor.dtype)))


class InFloat64(Mode):
    """Keeps every value in float64, whatever dtype the code asks for. Casts to 8 bits are meant, and stay."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.view.dtype:
            raise NotImplementedError("the code reads a value's bits")

        def wide(given: Any) -> Any:
            if isinstance(given, torch.dtype):
                return _WIDER.get(given, given)
            return widened(given) if tensors_in(given) else given

        if func.is_view and func is not torch.ops.aten.lift_fresh.default:
            return func(*args, **(kwargs or {}))
        return widened(func(*map(wide, args), **{key: wide(value) for key, value in (kwargs or {}).items()}))


class Signed(TorchFunctionMode):
    """Stretches `torch.rand` over [-1, 1). Whatever structure the generator then gives its draws is kept."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return result.mul_(2).sub_(1) if func in (torch.rand, torch.rand_like) else result


def _holds_nan(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def mark_blank(tensor: torch.Tensor) -> torch.Tensor:
    """Fill an output buffer: alike on every run of one seed, and wrong wherever it is left unwritten."""
    tensor.detach().fill_(math.nan if _holds_nan(tensor) else _BLANK)
    return tensor


class Blanks(TorchFunctionMode):
    """Finds the tensors that a generator allocates and never fills: they are there to be written."""

    def __init__(self) -> None:
        super().__init__()
        self._allocated: list[torch.Tensor] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty):
            self._allocated.append(mark_blank(result))
        return result

    def holds(self, tensor: torch.Tensor) -> bool:
        address = tensor.untyped_storage().data_ptr()
        if not tensor.numel() or all(blank.data_ptr() != address for blank in self._allocated):
            return False
        return bool((tensor.isnan() if _holds_nan(tensor) else tensor == mark_blank(tensor.new_empty(()))).all())
