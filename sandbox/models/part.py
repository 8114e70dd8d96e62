"""Equal calls of modules as one part, which holds at every shape that ran the same code."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from problems.base import Cost
from problems.importers.judged.tally import Tally
from problems.importers.judged.tensors import distance, tensors_in
from sandbox.models import other_sizes, settings, swap
from sandbox.models.draws import ValueSummary, summary_of
from sandbox.models.listing import CallListing, NotExtractable
from sandbox.models.messages import ShapeParams
from sandbox.models.recording import CallKey, signature_of
from sandbox.models.sizes import Column, formula, free_sizes, generalised
from sandbox.runner.model_step import reachable


class Part:
    """`calls` has a row for each call of a module, with its listing at each of `shapes`. The first shape is timed."""

    def __init__(self, calls: Sequence[Sequence[CallListing]], shapes: Sequence[ShapeParams]) -> None:
        self.calls, self.shapes = calls, shapes
        self.listings = calls[len(calls) // 2]  # the first layer's values are often unlike the others'
        self.listing = self.listings[0]
        self.kind = type(self.listing.call.module).__name__
        self.modules = list(dict.fromkeys(row[0].call.key[0] for row in calls))
        self.summaries: dict[int, list[ValueSummary]] = {}  # of the inputs, by shape
        self.cost = Cost(0, 0, 0)  # of one forward pass at the timed shape

        self._parameters: dict[str, Column] = {
            name: tuple(shape[name] for shape in shapes)
            for name in shapes[0]
            if all(type(shape.get(name)) is int for shape in shapes) and name.isidentifier()
        }
        columns = {
            (at, dim): tuple(listing.inputs[at].tensor.shape[dim] for listing in self.listings)
            for at, each in enumerate(self.listing.inputs)
            for dim in range(len(each.tensor.shape))
        }
        self.sizes = free_sizes(columns.values(), self._parameters)
        origins = {name: next(at for at in columns if columns[at] == column) for name, column in self.sizes.items()}
        body = generalised([listing.body for listing in self.listings], self.sizes)
        used = {name: at for name, at in origins.items() if re.search(rf"\b{name}\b", body)}
        read = [f"{name} = {self.listing.inputs[at].name}.shape[{dim}]" for name, (at, dim) in used.items()]
        self.body = "\n".join([*read, body])
        self._origins, self._proven = origins, dict[CallKey, str]()
        for row in calls:
            swap.source(row, self.sizes, origins, "")  # it raises if a number in a call follows none of the sizes

    def sizes_at(self, shape: ShapeParams) -> dict[str, int] | None:
        """The part's sizes at one of the model's shapes, which need not have run. None if they cannot be told."""
        if shape in self.shapes:
            return {name: column[self.shapes.index(shape)] for name, column in self.sizes.items()}
        varied = {name: column for name, column in self._parameters.items() if len(set(column)) > 1}
        formulas = {name: formula(column, varied) for name, column in self.sizes.items()}
        if None in formulas.values() or any(shape.get(n) != self.shapes[0].get(n) for n in shape.keys() - varied):
            return None
        return (
            {name: eval(str(text), dict(shape)) for name, text in formulas.items()}
            if varied.keys() <= shape.keys()
            else None
        )

    def prove(self, row: Sequence[CallListing], given: dict[str, Any]) -> None:
        """Find the other sizes at which one of `calls` runs this part's code. `given` is from the first shape."""
        if self.sizes:
            self._proven[row[0].call.key] = other_sizes.condition(row, self.sizes, self._reference(), given)

    def is_proven(self) -> bool:
        """False if a module could not be followed on symbolic sizes, or turns one into a plain integer."""
        return all(text and not re.search(r"\(\w+ == \d+\)", text) for text in self._proven.values())

    def swaps(
        self,
        spare: Mapping[CallKey, Any],
        reads: Mapping[tuple[CallKey, ...], settings.Reads],
        listed: list[ShapeParams],
    ) -> list[dict[str, Any]]:
        """What an assembled file needs, for each set of modules that are called alike. `listed` are the problem's."""
        alike: dict[tuple[str, str, str, str], list[CallListing]] = {}
        columns = {name: [*column, *(sizes[name] for sizes in listed)] for name, column in self.sizes.items()}
        limits = {"limits": {name: (min(column), max(column)) for name, column in columns.items()}}
        for row in self.calls:
            key, inside = row[0].call.key, list(row[0].call.module.modules())
            source = swap.source(row, self.sizes, self._origins, self._proven.get(key, ""))
            read = (each for keys, each in reads.items() if key in keys)
            tests = settings.tests({f"inside[{at}]": module for at, module in enumerate(inside)}, read, plain=False)
            classes, traced = [type(module).__name__ for module in inside], spare.get(key) and spare[key] | limits
            alike.setdefault((source, str(classes), repr(traced), settings.source(tests, "inside")), []).append(row[0])
        return [
            {
                "modules": list(dict.fromkeys(each.call.key[0] for each in listings)),
                "source": source,
                "signature": repr(signature_of(listings[0].call.module)),
                "settings": repr(swap.settings(listings)),
                "reads": read_source,
                "traced": traced,
                "types": [[kind.__module__, kind.__qualname__] for kind in swap.result_types(listings[0])],
            }
            for (source, _, traced, read_source), listings in alike.items()
        ]

    def _reference(self) -> Callable[..., Any]:
        names: dict[str, Any] = {"torch": torch, "F": torch.nn.functional}
        parameters = ", ".join(each.name for each in self.listing.inputs)
        exec(f"def reference({parameters}):\n    " + self.body.replace("\n", "\n    "), names)
        return names["reference"]

    def replay(self, shape: int, given: Mapping[str, Any]) -> list[torch.Tensor]:
        """Run the part's own text on a real call's arguments. Gives its outputs, and then what it wrote."""
        inputs, written = self.listings[shape].inputs, self.listing.written
        scope = {"self": self.listing.call.module, "given": given}
        data = {each.name: eval(swap.place(each.route), scope).detach() for each in inputs}
        self.summaries[shape] = [summary_of(tensor, name) for name, tensor in data.items()]
        data |= {name: data[name].clone() for name in written}
        try:
            with torch.no_grad(), Tally(data) as tally:
                results = tensors_in([self._reference()(**data), [data[name] for name in written]])
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise NotExtractable(f"its recorded calls fail on their own ({type(error).__name__}: {error})") from None
        if shape == 0:
            self.cost = tally.cost(results)
        return results

    def confirm(self, replayed: list[torch.Tensor], given: Mapping[str, Any], result: Any) -> None:
        """Raise unless `replay` gave what the module did."""
        scope = {"self": self.listing.call.module, "given": given}
        known = {id(value) for _, value in reachable((scope["self"], dict(given)))}
        made = {id(t): t for _, t in reachable(result) if isinstance(t, torch.Tensor) and id(t) not in known}
        written = [eval(swap.place(i.route), scope) for i in self.listing.inputs if i.name in self.listing.written]
        real = [tensor.detach() for tensor in (*made.values(), *written)]
        limit = 1e-3 if all(tensor.element_size() >= 4 for tensor in real) else 3e-2
        if len(real) != len(replayed) or not distance(replayed, real) <= limit:
            raise NotExtractable("it does work that PyTorch's functions do not show, as a compiled extension does")
