"""The Python that an assembled file runs in place of a module's `forward`: is this call like the recorded ones?"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from sandbox.models.listing import CallListing, NotExtractable, gap, literal
from sandbox.models.recording import SeenObject, SeenTensor
from sandbox.models.settings import is_plain
from sandbox.models.sizes import Column, generalised
from sandbox.runner.model_step import Route, spelled

_AND = "\n        and "
_SOURCE = """\
def swap(self, given, operator, limits, types):
    if not (
        {kinds}
    ):
        return None
    {sizes}
    if not (
        {values}
    ):
        return None
    result = operator(({data},))
    return [{result}]
"""


def place(route: Route) -> str:
    """Python for what a route leads to, from the module `self` and the dict of arguments `given`."""
    text = "self" if route[0] == "self" else f"given[{route[0]!r}]"
    for key in route[1:]:
        is_odd = str(key)[:1] == "." and not key[1:].isidentifier()
        text = f"getattr({text}, {key[1:]!r})" if is_odd else text + spelled((key,))
    return text


def _relevant(listing: CallListing) -> Iterator[tuple[Route, Any]]:
    """What the arguments hold. Of a list inside an object, such as a cache's layers, only the items that are used."""
    given = listing.call.given
    used = {each.route[:end] for each in listing.inputs for end in range(1, len(each.route) + 1)}

    def is_passed_over(route: Route) -> bool:
        in_object = any(str(key)[:1] == "." for key in route[:-1])
        return in_object and type(route[-1]) is int and route[:-1] in used and route not in used

    for route, value in given.items():
        if route[0] != "self" and not any(is_passed_over(route[:end]) for end in range(2, len(route) + 1)):
            yield route, value


def conditions(listing: CallListing) -> str:
    """Two blocks, with gaps: the kinds of the arguments, and then their sizes and values. The result comes last."""
    call, used = listing.call, {each.tensor.number for each in listing.inputs}
    names = [route[0] for route in call.given if len(route) == 1 and route[0] != "self"]
    kinds, values = [f"len(given) == {len(names)}", *(f"{name!r} in given" for name in names)], []
    for route, value in _relevant(listing):
        at = place(route)
        if str(route[-1])[:1] == ".":
            kinds.append(f"hasattr({place(route[:-1])}, {route[-1][1:]!r})")
        elif len(route) > 1 and isinstance(route[-1], str):
            kinds.append(f"{route[-1]!r} in {place(route[:-1])}")
        if isinstance(value, SeenTensor):
            kinds.append(f"isinstance({at}, torch.Tensor)")
            if value.number in used and listing.routes[value.number] != route:
                values.append(f"{at} is {place(listing.routes[value.number])}")
            elif value.number in used:
                kinds += [f"not {at}.is_nested", f"{at}.dtype == {value.dtype}", f"{at}.dim() == {len(value.shape)}"]
                values += [f"{at}.shape[{dim}] == {gap(size)}" for dim, size in enumerate(value.shape)]
        elif isinstance(value, SeenObject):
            if value.length is not None:
                kinds += [f"isinstance({at}, (tuple, list, dict))", f"len({at}) == {value.length}"]
            elif value.kind is not torch.device:
                kinds.append(f"type({at}).__name__ == {value.kind.__name__!r}")
        elif value is None or type(value) is bool:
            kinds.append(f"{at} is {value}")
        else:
            kinds.append(f"not isinstance({at}, torch.Tensor)")
            values.append(f"{at} == {literal(value)}")
    for route, value in call.given.items():
        is_tied = isinstance(value, SeenTensor) and value.number in used and listing.routes[value.number] != route
        if route[0] == "self" and is_tied:
            values.append(f"{place(route)} is {place(listing.routes[value.number])}")
    device = f"{place(listing.inputs[0].route)}.device.type"
    values.append(
        f"torch.is_autocast_enabled({device}) and torch.get_autocast_dtype({device}) == {call.autocast}"
        if call.autocast
        else f"not torch.is_autocast_enabled({device})"
    )
    return "\f".join([_AND.join(kinds), _AND.join(values), _result(listing, call.result, result_types(listing))])


def result_types(listing: CallListing) -> list[type]:
    def inside(value: Any) -> Iterator[type]:
        if isinstance(value, SeenObject) and value.route is None:
            yield value.kind
            value = value.fields
        for item in value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ():
            yield from inside(item)

    return list(dict.fromkeys(inside(listing.call.result)))


def _result(listing: CallListing, value: Any, types: list[type]) -> str:
    if isinstance(value, SeenTensor):
        numbers = [tensor.number for tensor in listing.outputs]
        if value.number not in numbers:
            return place(listing.routes[value.number])
        return "result" if len(numbers) == 1 else f"result[{numbers.index(value.number)}]"
    if isinstance(value, tuple | list):
        items = "".join(f"{_result(listing, item, types)}, " for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(k)}: {_result(listing, item, types)}" for k, item in value.items()) + "}"
    if not isinstance(value, SeenObject):
        return literal(value)
    if value.route:
        return place(value.route)
    if not value.fields or "<" in value.kind.__qualname__:
        raise NotExtractable(f"it returns a {value.kind.__name__}, which cannot be built again from tensors")
    fields = ", ".join(f"{name}={_result(listing, item, types)}" for name, item in value.fields.items())
    return f"types[{types.index(value.kind)}]({fields})"


def source(
    listings: Sequence[CallListing], sizes: Mapping[str, Column], origins: Mapping[str, tuple[int, int]], proven: str
) -> str:
    """For one module, from its call at each shape. `origins` has the input and dimension that gives each size.

    `proven` says at which further sizes the module runs the same code.
    """
    inputs = listings[0].inputs
    kinds, values, result = generalised(list(map(conditions, listings)), sizes).split("\f")
    read = [f"{name} = {place(inputs[at].route)}.shape[{dim}]" for name, (at, dim) in origins.items()]
    within = [f"limits[{name!r}][0] <= {name} <= limits[{name!r}][1]" for name in sizes]
    if sizes:
        seen = (" and ".join(map("{} == {}".format, sizes, row)) for row in zip(*sizes.values(), strict=True))
        within.append(f"({' or '.join(filter(None, [proven, *dict.fromkeys(seen)]))})  # the same code")
    data = ", ".join(place(each.route) for each in inputs)
    return _SOURCE.format(
        kinds=kinds, sizes="\n    ".join(read), values=_AND.join([*within, values]), data=data, result=result
    )


def settings(listings: Sequence[CallListing]) -> list[tuple[str, dict[str, Any]]]:
    """The class of each module inside a part, and the plain attributes on which all these calls agree.

    A weight that is None counts as one. `forward` is among them if the module has one of its own.
    """
    found = []
    for first, *others in zip(*(each.call.module.modules() for each in listings), strict=False):
        plain = {name: value for name, value in vars(first).items() if name[0] != "_" and is_plain(value)}
        agreed = {n: v for n, v in plain.items() if all(repr(vars(other).get(n)) == repr(v) for other in others)}
        agreed |= {name: None for name, value in {**first._parameters, **first._buffers}.items() if value is None}
        agreed |= {"forward": True} if "forward" in vars(first) else {}
        found.append((type(first).__name__, agreed))
    return found
