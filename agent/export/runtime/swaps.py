"""Faster kernels for one model. Written by Warplog, which it does not need.

    from fast import apply
    apply(model)

`apply` replaces the `forward` of some modules, and leaves their weights and the `state_dict` as they are. A call unlike
those that were recorded runs the module's own `forward`, with one warning, or raises if WARPLOG_STRICT=1 is set.
`remove(model)` undoes it. `CALLS` counts the calls of each kernel outside torch.compile.
"""

import collections
import functools
import importlib
import inspect
import itertools
import linecache
import os
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch

CALLS: collections.Counter[str] = collections.Counter()
OPERATORS: dict[str, Any] = {}  # by problem: its export, as a module
_SWAPS: list["ModuleSwap"] = []
_WARNED: set[str] = set()
_IN_RECORDED_CALL = [False]
_EARLIER = f"_forward_before_{id(CALLS)}"  # holds a `forward` that the module itself had, so that a copy gets its own
_HOOKS = torch.nn.modules.module  # those for all modules are its globals


def apply(model: torch.nn.Module) -> torch.nn.Module:
    """Swap the kernels into `model`, or into the model that it wraps, and return it. Call it before torch.compile."""
    modules = dict(model.named_modules())
    chosen: dict[torch.nn.Module, list[ModuleSwap]] = {}
    for swap in _SWAPS:
        for module in swap.targets(modules):
            chosen.setdefault(module, []).append(swap)
    if _SWAPS and not chosen:
        wanted = f"{_SWAPS[0].settings[0][0]} at {_SWAPS[0].modules[0]!r}"
        raise ValueError(f"this file was assembled for another model: this {type(model).__name__} has no {wanted}")
    if getattr(sys.modules.get(__name__), "CALLS", None) is not CALLS:  # torch.compile looks this file up by its name
        twin = _module("assembled", "")
        globals()["__name__"] = twin.__name__
        vars(twin).update(globals())
    remove(model)
    for module, swaps in chosen.items():
        choices = [(swap, [_class_named(module, *each) for each in swap.types]) for swap in swaps]
        _replace_forward(module, functools.partial(_run_kernel, choices))
    recorded = next((swap.traced for swap in _SWAPS if swap.traced), None)
    for module in modules.values():
        if recorded and type(module).__name__ == recorded["kind"] and module not in chosen:
            _replace_forward(module, functools.partial(_run_model, recorded))
    return model


def remove(model: torch.nn.Module) -> torch.nn.Module:
    """Give each module its own `forward` back."""
    for module in model.modules():
        forward: Any = vars(module).get("forward")
        is_unpickled = getattr(forward, "__func__", None) is type(module).forward and forward.__self__ is module
        if is_unpickled or getattr(forward, "swapped_by", None) is CALLS:
            del vars(module)["forward"]
            if (earlier := vars(module).pop(_EARLIER, None)) is not None:
                vars(module)["forward"] = earlier
    return model


class ModuleSwap:
    """One kernel, for the modules that call it alike. `source` tests a call, and maps it to the kernel's arguments."""

    def __init__(self, name: str, limits: dict[str, tuple[int, int]], call: dict[str, Any]) -> None:
        self.name, self.operator = name, OPERATORS[name].custom_kernel
        self.limits = dict(limits)  # were it shared, torch.compile would check before every step that it still is
        self.guarded = OPERATORS[name].OPERATOR._guarded
        self.modules, self.settings, self.signature = call["modules"], call["settings"], call["signature"]
        self.types, self.traced, self.source = call["types"], call["traced"], call["source"]
        code = _module(f"{name}_swap", f"import torch\n{self.source}\n{_settings_test(self.settings)}")
        self.call, self.has_settings = code.swap, code.has_settings

    def targets(self, modules: dict[str, torch.nn.Module]) -> list[torch.nn.Module]:
        alike = {name: module for name, module in modules.items() if type(module).__name__ == self.settings[0][0]}
        if all(name in alike for name in self.modules):
            return [alike[name] for name in self.modules]
        endings = tuple(f".{name}" if name else "" for name in self.modules)
        return [module for name, module in alike.items() if f".{name}".endswith(endings)]

    def fits(self, module: torch.nn.Module) -> bool:
        """Whether the modules inside are those that were recorded, in the same mode, with no new hook or patch."""
        inside, patched = list(module.modules()), []
        if _HOOKS._global_forward_hooks or _HOOKS._global_forward_pre_hooks:
            return False
        for each in inside:
            own = each.__dict__
            patched.append((own[_EARLIER] if _EARLIER in own else own.get("forward")) is not None)
        for each in inside[1:]:
            if each._forward_hooks or each._forward_pre_hooks or each._backward_hooks or each._backward_pre_hooks:
                return False
        return self.has_settings(inside, patched)

    def failed_test(self, module: torch.nn.Module, given: dict[str, Any]) -> str:
        """The first test of `source` that a call fails."""
        scope = {"torch": torch, "self": module, "given": given, "limits": self.limits}
        for line in self.source.partition("    result = ")[0].strip().splitlines()[1:]:
            text = line.strip().removeprefix("and ")
            if " = " in text:
                exec(text, scope)
            elif text not in ("", "if not (", "):", "return None") and not eval(text, scope):
                for size, (least, most) in self.limits.items():
                    if text.startswith(f"limits[{size!r}]"):
                        return f": `{size}` is {scope[size]}, and was checked from {least} to {most}"
                seen = {
                    name: tuple(each.shape) if torch.is_tensor(each) else type(each).__name__
                    for name, each in given.items()
                }
                return f": `{text}` is false for {seen}"
        return ""


def _settings_test(settings: list[tuple[str, dict[str, Any]]]) -> str:
    """As code, since torch.compile would check before every step that a table of them has not changed."""
    tests = [f"patched == {['forward' in attributes for _, attributes in settings]}"]
    for at, (kind, attributes) in enumerate(settings):
        tests.append(f"type(inside[{at}]).__name__ == {kind!r}")
        for name, value in attributes.items():
            read = f"getattr(inside[{at}], {name!r}, None)"
            if value is None:
                tests.append(f"{read} is None")
            elif name != "forward":
                tests.append(f"not isinstance(value := {read}, torch.Tensor) and value == {value!r}")
    return "def has_settings(inside, patched):\n    return (\n        " + "\n        and ".join(tests) + "\n    )\n"


def _class_named(owner: torch.nn.Module, module_name: str, name: str) -> Any:
    """The class of a result. One from the model's own file is found by way of the module that returns it."""
    first, *rest = name.split(".")
    scope = inspect.unwrap(type(owner).forward).__globals__
    found = scope[first] if first in scope else getattr(importlib.import_module(module_name), first)
    return functools.reduce(getattr, rest, found)


def _by_name(signature: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
    parameters, given = signature[0], dict(signature[1])
    for at, value in enumerate(arguments):
        given[parameters[at] if at < len(parameters) else f"argument{at}"] = value
    given.update(named)
    return {name: value for name, value in given.items() if value is not None}


def _replace_forward(module: torch.nn.Module, call: Callable[..., Any]) -> None:
    """`call` gets the `forward` that it replaces, the module, and the call's arguments."""
    own, patched = type(module).forward, vars(module).get("forward")
    earlier = own if patched is None else lambda self, *arguments, **named: getattr(self, _EARLIER)(*arguments, **named)

    def forward(self: torch.nn.Module, *arguments: Any, **named: Any) -> Any:
        return call(earlier, self, arguments, named)

    vars(forward).update(__signature__=inspect.signature(own), swapped_by=CALLS)
    vars(module).update({_EARLIER: patched, "forward": types.MethodType(forward, module)})


def _run_kernel(choices: Any, earlier: Any, module: torch.nn.Module, arguments: Any, named: Any) -> Any:
    reason = "its layers, their mode, hooks or `forward` have changed"
    for swap, classes in choices:
        if swap.fits(module):
            given = _by_name(swap.signature, arguments, named)
            if swap.traced and _is_traced() and _IN_RECORDED_CALL[0]:
                given = {name: value for name, value in given.items() if name not in swap.traced["spare"]}
            fallbacks = 0 if torch.compiler.is_compiling() else swap.guarded.fallbacks
            found = swap.call(module, given, swap.operator, swap.limits, classes)
            if found is not None:
                if not torch.compiler.is_compiling() and swap.guarded.fallbacks == fallbacks:
                    CALLS[swap.name] += 1
                return found[0]
            reason = "the call is unlike those that were checked"
            if not torch.compiler.is_compiling() and swap.name not in _WARNED:
                reason += swap.failed_test(module, given)
    _report_fallback(choices[0][0].name, reason)
    return earlier(module, *arguments, **named)


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _run_model(recorded: Any, earlier: Any, model: torch.nn.Module, arguments: Any, named: Any) -> Any:
    """A traced model may pass on a needless mask. That is known to be so only in the recorded kind of call."""
    if not _is_traced():
        return earlier(model, *arguments, **named)
    given = _by_name(recorded["signature"], arguments, named)
    described = {name: "a tensor" if isinstance(value, torch.Tensor) else value for name, value in given.items()}
    _IN_RECORDED_CALL[0] = described == recorded["arguments"]
    try:
        return earlier(model, *arguments, **named)
    finally:
        _IN_RECORDED_CALL[0] = False


def _report_fallback(name: str, reason: str) -> str:
    if os.environ.get("WARPLOG_STRICT", "0") not in ("", "0"):
        raise RuntimeError(f"{name} cannot use its kernel: {reason}. Without WARPLOG_STRICT it runs its own forward")
    if name not in _WARNED:
        _WARNED.add(name)
        advice = "This warning comes once. WARPLOG_STRICT=1 makes each such call an error."
        warnings.warn(f"{name} runs its own forward, not its kernel: {reason}. {advice}", stacklevel=3)
    return reason


vars(_report_fallback)["_dynamo_marked_constant"] = True  # torch.compile runs it, and does not trace it


def _module(stem: str, source: str) -> Any:
    name = next(name for copy in itertools.count() if (name := f"_warplog_{stem}_{copy}") not in sys.modules)
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = path = f"{globals().get('__file__', 'assembled')}:{name}"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def _add_kernel(name: str, *, limits: dict[str, tuple[int, int]], calls: list[dict[str, Any]], export: str) -> None:
    OPERATORS[name] = _module(name, export)
    _SWAPS.extend(ModuleSwap(name, limits, call) for call in calls)
