"""Which calls the judge's checks vouch for."""

import ast
import copy
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from sandbox.signature import OPAQUE

from .trees import LeafPath, leaves_of

Sizes = tuple[int, ...]
_TENSOR_TEXT = re.compile(r"(\w+)(\[[\d, ]*\])(?: strides (\[[\d, ]*\]))?")
_NUMBER_TEXT = re.compile(r"-?\d+(\.\d+)?(e[-+]\d+)?")


def parse_tensor(text: str) -> tuple[str, Sizes, Sizes | None] | None:
    """The dtype, shape and strides in one leaf of a signature. None for a plain value."""
    if not (found := _TENSOR_TEXT.fullmatch(text)):
        return None
    return found[1], tuple(ast.literal_eval(found[2])), tuple(ast.literal_eval(found[3])) if found[3] else None


def example_of(signature: Any, make: Callable[[Sizes, torch.dtype, Sizes], torch.Tensor]) -> Any:
    """A tree with this signature. `make` gives a tensor for a shape, a dtype and strides."""
    if isinstance(signature, list):
        return tuple(example_of(item, make) for item in signature)
    if isinstance(signature, dict):
        return {key: example_of(item, make) for key, item in signature.items()}
    if tensor := parse_tensor(signature):
        dtype, shape, strides = tensor
        return make(shape, getattr(torch, dtype), strides or _dense_strides(shape, range(len(shape))))
    return ast.literal_eval(signature)


def _dense_strides(shape: Sizes, order: Iterable[int]) -> Sizes:
    """`order` lists the dimensions from the outermost in."""
    strides, step = [0] * len(shape), 1
    for dimension in reversed(list(order)):
        strides[dimension], step = step, step * max(shape[dimension], 1)
    return tuple(strides)


def _layout_of(shape: Sizes, strides: Sizes | None) -> tuple[str, Sizes]:
    """An order of dimensions, without the expanded ones, holds for other sizes too. Other strides hold as they are."""
    spread = [dimension for dimension in range(len(shape)) if not strides or strides[dimension]]
    order = tuple(sorted(spread, key=lambda dimension: -strides[dimension] if strides else 0))
    return ("order", order) if strides in (None, _dense_strides(shape, order)) else ("strides", strides or ())


def overlaps_itself(shape: Sizes, strides: Sizes) -> bool:
    reach = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


class ParsedCall:
    """A signature, parted into what may vary (`sizes` and `numbers`) and what may not (`kind`)."""

    def __init__(self, arguments: Any, params: Any = None, slower: bool = False, **_: Any) -> None:
        self.texts: dict[LeafPath, str] = dict(leaves_of(arguments))
        self.params, self.slower = params or {}, slower
        tensors = {path: tensor for path, text in self.texts.items() if (tensor := parse_tensor(text))}
        self.numbers = {path: ast.literal_eval(t) for path, t in self.texts.items() if _NUMBER_TEXT.fullmatch(t)}
        self.shapes = [shape for _, shape, _ in tensors.values()]
        self.sizes = tuple(itertools.chain(*self.shapes))
        self.layouts = tuple(_layout_of(shape, strides) for _, shape, strides in tensors.values())
        kinds: dict[LeafPath, Any] = {path: (dtype, len(shape)) for path, (dtype, shape, _) in tensors.items()}
        self.kind = tuple((self.texts | kinds | {path: type(n) for path, n in self.numbers.items()}).items())


class SizeRule:
    """All that holds for each of the checked sizes, and that a kernel may therefore assume.

    `text` is that as Python on the sizes `s`. It branches little, so torch.compile can trace it on symbolic sizes.
    """

    def __init__(self, checked: list[Sizes], freedom: int) -> None:
        """`freedom` is the number of the generator's arguments that differ among them."""
        columns = list(zip(*checked, strict=True))
        firsts = [columns.index(column) for column in columns]
        varying = [at for at, column in enumerate(columns) if firsts[at] == at and len(set(column)) > 1]

        def holds(test: str) -> bool:
            code = compile(test, "rule", "eval")
            return all(eval(code, {"s": sizes}) for sizes in checked)

        ties = [tie for tie in self._ties_among(varying, max(checked, key=math.prod)) if holds(tie[1])]
        tests = [f"s[{at}] == s[{first}]" for at, first in enumerate(firsts) if first != at]  # equal sizes stay equal
        tests += [self._fits(f"s[{at}]", columns[at]) for at in sorted(set(firsts))]
        tests += [*(test for _, test in ties), *filter(holds, self._relations_among(varying))]
        is_understood = len(set(varying) - {derived for derived, _ in ties}) <= freedom
        self.text = " and ".join(tests or ["True"]) if is_understood else "False"

    @staticmethod
    def _ties_among(varying: list[int], one: Sizes) -> Iterator[tuple[int, str]]:
        """Ways in which one size could follow from others, and which size that is."""
        for a, b in itertools.combinations(varying, 2):
            yield b, f"s[{a}] * {one[b]} == s[{b}] * {one[a]}"
            yield b, f"s[{a}] - s[{b}] == {one[a] - one[b]}"
            for c in (c for c in varying if c not in (a, b)):
                yield c, f"s[{a}] * s[{b}] * {one[c]} == s[{c}] * {one[a] * one[b]}"
                yield c, f"s[{a}] + s[{b}] == s[{c}]"

    @staticmethod
    def _relations_among(varying: list[int]) -> Iterator[str]:
        for a, b in itertools.permutations(varying, 2):
            yield from (f"s[{a}] <= s[{b}]", f"s[{a}] < s[{b}]", f"s[{b}] != 0 and s[{a}] % s[{b}] == 0")

    def allows(self, sizes: Sizes) -> bool:
        return eval(self.text, {"s": sizes})

    @staticmethod
    def _fits(size: str, checked: Sizes) -> str:
        used, listed, between = {each for each in checked if each}, set(checked), []
        if len(used) > 1 and all(each.bit_count() == 1 for each in used):  # they are all powers of two
            listed |= {1 << power for power in range(min(used).bit_length(), max(used).bit_length())}
        elif len(used) > 1:
            odd = f" & ({size} % 2 == 1)" * all(each % 2 for each in used)
            between = [f"({size} > {min(used)}) & ({size} < {max(used)}) & ({size} % {math.gcd(*used)} == 0){odd}"]
        return " | ".join([*(f"({size} == {each})" for each in sorted(listed)), *between])


class CallGroup:
    """Checked calls of one kind and layout."""

    def __init__(self, calls: list[ParsedCall], sizes_vary: bool) -> None:
        self._calls, self._sizes_vary = calls, sizes_vary
        columns = set(zip(*(call.sizes for call in calls), strict=True))
        values = {path: tuple(call.numbers[path] for call in calls) for path in calls[0].numbers}
        shapes = [repr(call.params) for call in calls]
        # A number varies only if it repeats a size, or if the generator draws it at random.
        self._lengths = [path for path, column in values.items() if column in columns and type(column[0]) is int]
        self._drawn = {
            path: (min(column), max(column))
            for path, column in values.items()
            if len(set(zip(shapes, column, strict=True))) > len(set(shapes)) and path not in self._lengths
        }
        self._fixed = [path for path in values if path not in self._lengths and path not in self._drawn]

    def _sizes(self, call: ParsedCall) -> Sizes:
        return (*call.sizes, *(call.numbers[path] for path in self._lengths))

    def vouching(self, call: ParsedCall) -> ParsedCall | None:
        """The checked call of these very sizes, or else `call` in the checked layout if they allow its sizes."""
        alike = [each for each in self._calls if all(each.numbers[p] == call.numbers[p] for p in self._fixed)]
        if not alike or not all(low <= call.numbers[path] <= high for path, (low, high) in self._drawn.items()):
            return None
        if same := [each for each in alike if self._sizes(each) == self._sizes(call)]:
            return same[0]
        if not (self._sizes_vary and self._rule(alike).allows(self._sizes(call))):
            return None
        allowed = copy.copy(call)
        allowed.layouts = alike[0].layouts
        return allowed

    def _rule(self, calls: list[ParsedCall]) -> SizeRule:
        freedom = sum(len({repr(each.params.get(name)) for each in calls}) > 1 for name in calls[0].params)
        return SizeRule(list(map(self._sizes, calls)), freedom)

    def test(self) -> str:
        """Whether `vouching` finds a call that is not slower, as Python on the sizes `s` of a call without numbers."""
        firsts = {call.sizes: call.slower for call in reversed(self._calls)}
        same = {sizes: " and ".join(f"s[{at}] == {n}" for at, n in enumerate(sizes)) or "True" for sizes in firsts}
        allowed = [self._rule(self._calls).text] * self._sizes_vary + list(same.values())
        slower = [f"not ({text})" for sizes, text in same.items() if firsts[sizes]]
        return " and ".join([*slower, f"({' or '.join(allowed)})"])


class CheckedCalls:
    def __init__(self, calls: list[dict[str, Any]], names: list[str], sizes_vary: bool) -> None:
        self._calls, self._names = [ParsedCall(**call) for call in calls], names
        grouped: dict[Any, list[ParsedCall]] = {}
        for call in self._calls:
            grouped.setdefault((call.kind, call.layouts), []).append(call)
        self._groups = [(kind, CallGroup(members, sizes_vary)) for (kind, _), members in grouped.items()]

    def strides_for(self, signature: Any) -> list[Sizes] | str:
        """The strides with which the kernel may be given each tensor, or the reason why it may not run."""
        call = ParsedCall(signature)
        if OPAQUE in call.texts.values():
            return "an argument is an object that the guards cannot look into"
        found = [match for kind, group in self._groups if kind == call.kind and (match := group.vouching(call))]
        if not found:
            return self._difference(call)
        if not (faster := [match for match in found if not match.slower]):
            return "the kernel was slower than the reference at this shape"
        layouts = min((match.layouts for match in faster), key=lambda layouts: layouts != call.layouts)
        return [
            _dense_strides(shape, numbers) if form == "order" else numbers
            for shape, (form, numbers) in zip(call.shapes, layouts, strict=True)
        ]

    def source(self) -> str:
        """Defines `vouches(data)` for a tuple of tensors: whether `strides_for` would give strides."""
        lines = ["def vouches(data):", "    kinds = [(it.dtype, it.ndim) for it in data if it is not None]"]
        for kind, group in self._groups:
            if all(len(path) == 1 and isinstance(each, tuple) for path, each in kind):
                kinds = ", ".join(f"(torch.{dtype}, {rank})" for _, (dtype, rank) in kind)
                lines += [f"    if kinds == [{kinds}]:", "        s = []", "        for it in data:"]
                lines += ["            s += it.shape", f"        if {group.test()}:", "            return True"]
        return "\n".join([*lines, "    return False\n"])

    def _difference(self, call: ParsedCall) -> str:
        kinds = [dict(each.kind) for each in self._calls]
        strange = [path for path, kind in call.kind if all(each.get(path) != kind for each in kinds)]
        for path in [*strange, *call.numbers, *call.texts]:
            checked = list(dict.fromkeys(each.texts[path] for each in self._calls if path in each.texts))
            if call.texts[path].partition(" strides ")[0] not in [text.partition(" strides ")[0] for text in checked]:
                first, *rest = path
                name = self._names[first] if isinstance(first, int) and first < len(self._names) else f"data[{first}]"
                name += "".join(f"[{part!r}]" for part in rest)
                return f"{name} is {call.texts[path][:80]}, but was checked as {' or '.join(checked[:6]) or 'absent'}"
        return "the kernel was not checked with these arguments together"
