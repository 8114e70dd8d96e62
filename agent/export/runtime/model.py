"""The guards of a module: its constructor's arguments, its layers, their settings and its mode."""

import copy
import inspect
from types import FunctionType
from typing import Any

import torch

from sandbox.signature import signature_of

from .trees import LeafPath


def weights_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters, buffers, and tensors that are plain attributes."""
    found: dict[str, torch.Tensor] = dict((*model.named_parameters(), *model.named_buffers()))
    for prefix, module in model.named_modules():
        loose = ((name, value) for name, value in vars(module).items() if isinstance(value, torch.Tensor))
        found.update({f"{prefix}.{name}".lstrip("."): value for name, value in loose})
    return found


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str | torch.dtype)


def _class_members(module: torch.nn.Module) -> dict[str, Any]:
    """The methods, properties and constants that its classes add to those of every module."""
    names = {name for kind in type(module).__mro__[:-2] for name in vars(kind)} - set(dir(torch.nn.Module))
    return {name: getattr(type(module), name) for name in sorted(names) if not name.startswith("__")}


class CheckedModel:
    """The model as the judge built it, without its weights."""

    def __init__(self, problem: Any, reads_mode: bool) -> None:
        """`reads_mode` says whether the problem's own code looks at `training`."""
        self._constructor = inspect.signature(problem.Model)
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            arguments = problem.get_init_inputs()
            self._model = problem.Model(*arguments)
        self._arguments = self._described(arguments, {})
        self.input_names = list(inspect.signature(self._model.forward).parameters)
        self._own_package = problem.__name__.partition(".")[0] if not reads_mode else None

        modules = dict(self._model.named_modules(remove_duplicate=False))
        positions = {name: position for position, name in enumerate(modules)}

        def place(name: str) -> tuple[int, str]:
            owner, _, attribute = name.rpartition(".")
            return positions[owner], attribute

        self._layers = [(*place(name), type(module)) for name, module in modules.items() if name]
        members = _class_members(self._model).items()
        self._methods = [(name, found) for name, found in members if isinstance(found, FunctionType | property)]
        self._modes = [(positions[name], each.training) for name, each in modules.items() if self._has_modes(each)]
        plumbing = vars(torch.nn.Module())
        self._settings = [
            (positions[prefix], name, copy.deepcopy(value), f"{prefix}.{name}".lstrip("."))
            for prefix, module in modules.items()
            for name, value in (_class_members(module) | vars(module) | module._parameters | module._buffers).items()
            if name not in plumbing and _is_plain(value)  # a bias may be None
        ]
        self._weights = [(name, *place(name)) for name in weights_of(self._model)]
        self._statistics = [
            f"{prefix}.{name}".lstrip(".")
            for prefix, module in modules.items()
            if module.training and getattr(module, "track_running_stats", False)
            for name, _ in module.named_buffers(recurse=False)
        ]

    def _has_modes(self, module: torch.nn.Module) -> bool:
        """Dropout that does anything is refused by the judge, which leaves the norms among torch's own layers."""
        package = type(module).__module__.partition(".")[0]
        return getattr(module, "track_running_stats", False) or package not in ("torch", self._own_package)

    def _described(self, arguments: Any, named: dict[str, Any]) -> dict[str, Any]:
        bound = self._constructor.bind(*arguments, **named)
        bound.apply_defaults()
        return signature_of(dict(bound.arguments))

    def written(self, calls: list[dict[str, Any]]) -> list[LeafPath]:
        """The running statistics, which a kernel may update."""
        return [(len(call["arguments"]) - 1, name) for call in calls[:1] for name in self._statistics]

    def reference(self, data: Any) -> Any:
        if not self._weights:
            return self._model(*data)
        return torch.func.functional_call(self._model, dict(data[-1]), tuple(data[:-1]))

    def difference(self, arguments: Any, named: dict[str, Any]) -> str:
        """How a model that is built with these arguments differs from the checked one."""
        for name, value in self._described(arguments, named).items():
            if value != self._arguments[name]:
                return f"the model was built with {name}={value}, but was checked with {self._arguments[name]}"
        return ""

    def data(self, model: torch.nn.Module, inputs: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...] | str:
        """The kernel's `data` for a call of `model`, or the reason why it may not run."""
        if named:
            following = self.input_names[len(inputs) : len(inputs) + len(named)]
            if sorted(following) != sorted(named):
                return "the kernel was not checked with these keyword arguments"
            inputs = (*inputs, *[named[name] for name in following])
        hooks = torch.nn.modules.module
        if self._layers and (hooks._global_forward_hooks or hooks._global_forward_pre_hooks):
            return "there is a hook on all modules"
        for name, method in self._methods:
            if getattr(type(model), name) is not method or name in model.__dict__:
                return f"the method {name} has been replaced"
        modules: list[Any] = [model]
        for owner, name, kind in self._layers:
            module = modules[owner]._modules.get(name)
            if type(module) is not kind or "forward" in module.__dict__:
                return f"the layer {name} has been replaced"
            if (
                module._forward_hooks
                or module._forward_pre_hooks
                or module._backward_hooks
                or module._backward_pre_hooks
            ):
                return f"the layer {name} has a hook"
            modules.append(module)
        for position, name, checked, path in self._settings:
            value = getattr(modules[position], name, None)
            if isinstance(value, torch.Tensor) or value != checked:
                return f"{path} has been changed since the model was built"
        for position, training in self._modes:
            if modules[position].training != training:
                return f"the kernel was checked in {'training' if training else 'evaluation'} mode"
        weights = {name: getattr(modules[owner], attribute) for name, owner, attribute in self._weights}
        return (*inputs, weights) if weights else inputs
