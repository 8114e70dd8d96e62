"""The export's one object, which sends each call down the quickest route that is right."""

import contextlib
import itertools
from typing import Any

import torch

from .embedded import EmbeddedModules
from .gradients import is_transformed
from .guards import TRANSFORMED, GuardedKernel
from .library import LibraryOperators, while_tracing
from .model import CheckedModel
from .own_backward import OwnBackward
from .redraw import redrawn


class ExportedOperator:
    def __init__(self, record: dict[str, Any], sources: dict[str, str], files: dict[str, str], origin: str) -> None:
        names = (record["operator"] + (f"_{copy}" if copy else "") for copy in itertools.count())
        name = next(name for name in names if not hasattr(torch.ops.warplog, name))  # the file may be imported twice
        modules = EmbeddedModules(f"_warplog_{name}", origin, files)
        self.problem = modules.run("problem_reference", sources["reference"])
        if "redraw" in record:
            record = redrawn(record, sources["generator"], modules, files)
        if record["is_model"]:
            self.model = CheckedModel(
                self.problem, any("training" in t for t in (sources["reference"], *files.values()))
            )
            record = record | {"arguments": self.model.input_names}
            reference, written = self.model.reference, self.model.written(record["calls"])
        else:
            reference = self.problem.reference_of_data
            written = [(record["arguments"].index(name),) for name in record["outputs"]]
        self.record = record
        self._guarded = GuardedKernel(record, sources["kernel"], modules, reference, written)
        self._operators = LibraryOperators(self._guarded, name)
        if record["gradients"]:
            self._operators.own_backward = OwnBackward(self._operators)

    def __call__(self, data: Any) -> Any:
        if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
            return self._operators(data)
        if is_transformed():
            return self._guarded.fall_back(TRANSFORMED, data)
        return self._guarded.call(data)  # in eager mode the dispatcher would only cost time

    def model_data(self, model: Any, inputs: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...] | None:
        """The kernel's `data` for a call of `ModelNew`, or None if its original `forward` has to run."""
        data = model._unchecked or (TRANSFORMED if torch.jit.is_tracing() else self.model.data(model, inputs, named))
        if isinstance(data, str):
            self._report_fallback(data)
            return None
        return data

    @while_tracing
    def _report_fallback(self, reason: str) -> str:
        self._guarded.report_fallback(reason)
        return reason

    def opcheck(self, data: Any) -> dict[str, str]:
        """`torch.library.opcheck` of the operator that a compiled call with `data` would use."""
        operator, arguments = self._operators.select(data)
        if operator is None:
            raise RuntimeError("no operator takes these arguments: compiled code would trace the reference")
        return torch.library.opcheck(operator, arguments)

    def kernel(self) -> Any:
        """The kernel's own module, without guards."""
        return self._guarded.kernel(self._guarded.checked_device())

    def forget_constants(self) -> None:
        """Have `prepare` run again, after a change that torch does not count, such as one through `.data`."""
        if self._guarded.prepared:
            self._guarded.prepared.forget()

    def embedded_name(self, own_names: dict[str, Any], name: str) -> Any:
        """The file's `__getattr__`: what the kernel or else the reference defines can be imported from it too."""
        kernel_names = self.record["kernel_names"].split()
        if name == "__all__":
            names = {*own_names, *(set(vars(self.problem)) - set(kernel_names))}
            with contextlib.suppress(ImportError):
                names |= set(kernel_names) & set(vars(self.kernel()))
            return sorted(each for each in names if not each.startswith("_"))
        if name.startswith("__") or not (name in kernel_names or hasattr(self.problem, name)):
            raise AttributeError(f"the export of {self.record['name']} has no attribute {name!r}")
        return getattr(self.kernel() if name in kernel_names else self.problem, name)
