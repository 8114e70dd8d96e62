"""Faster kernels for one model. Written by Warplog, which it does not need.

    from fast import apply
    apply(model)

`apply` replaces the `forward` of some modules, and leaves their weights and the `state_dict` as they are. A call unlike
those that were recorded runs the module's own `forward`, with one warning, or raises if WARPLOG_STRICT=1 is set.
`remove(model)` undoes it. Call `forget_constants()` after you change a weight through `.data`. `CALLS` counts the calls
of each kernel outside torch.compile.
"""

import collections
import functools
import importlib
import inspect
import itertools
import linecache
import math
import os
import re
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
_PLACES: dict[tuple[str, torch.device], str] = {}  # why a kernel cannot run on a device, if it cannot
_NO_READS = "def reads_alike(_):\n    return True\n"
_HOOK_KINDS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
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
    forget_constants()
    for module, swaps in chosen.items():
        choices = [(swap, [_class_named(module, *each) for each in swap.types]) for swap in swaps]
        _replace_forward(module, functools.partial(_run_kernel, choices))
    recorded = next((swap for swap in _SWAPS if swap.traced), None)
    for module in modules.values():
        if recorded and type(module).__name__ == recorded.traced["kind"] and module not in chosen:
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


def forget_constants() -> None:
    """Have each kernel prepare its weights again, after a change that torch does not count, as through `.data`."""
    for export in OPERATORS.values():
        export.OPERATOR.forget_constants()


class CallRefused(Exception):
    """The kernel may not run. Its export would run the problem's reference, which is only a trace of the module."""


class VouchedKernel:
    """An export, for those calls alone that its record vouches for."""

    def __init__(self, name: str) -> None:
        self.name, self.export, self.guarded = name, OPERATORS[name].custom_kernel, OPERATORS[name].OPERATOR._guarded
        record = self.guarded.record
        self.without_gradient = tuple(at for at, it in enumerate(record["arguments"]) if it not in record["gradients"])
        self.vouches = _module(f"{name}_record", f"import torch\n{self.guarded._checked.source()}").vouches

    def run(self, data: tuple[Any, ...]) -> Any:
        if not self.vouches(data):
            raise CallRefused(self._difference(data))
        if reason := _place_refusal(self.name, data[0].device):
            raise CallRefused(reason)
        if torch.is_grad_enabled():
            for at in self.without_gradient:
                if data[at].requires_grad:
                    raise CallRefused("it needs gradients that were not recorded. For inference, use torch.no_grad()")
        return self.export(data)

    def _difference(self, data: tuple[Any, ...]) -> str:
        if torch.compiler.is_compiling() or self.name in _WARNED:
            return "it was not checked at these sizes and dtypes, or was slower there"
        texts = [f"{each.dtype}{list(each.shape)}" if torch.is_tensor(each) else repr(each) for each in data]
        return str(self.guarded._checked.strides_for([text.removeprefix("torch.") for text in texts]))


def _place_refusal(name: str, device: torch.device) -> str:
    if (name, device) not in _PLACES:
        with torch.utils._python_dispatch._disable_current_modes():
            _PLACES[name, device] = OPERATORS[name].OPERATOR._guarded.place_refusal([torch.empty(0, device=device)])
    return _PLACES[name, device]


class ModuleSwap:
    """One kernel, for the modules that call it alike. `source` tests a call, and maps it to the kernel's arguments."""

    def __init__(self, kernel: VouchedKernel, limits: dict[str, tuple[int, int]], call: dict[str, Any]) -> None:
        self.name, self.kernel = kernel.name, kernel
        self.limits = dict(limits)  # were it shared, torch.compile would check before every step that it still is
        self.modules, self.settings, self.signature = call["modules"], call["settings"], call["signature"]
        self.types, self.traced, self.source = call["types"], call["traced"], call["source"]
        self.tests = f"{_settings_test(self.settings)}\n{call.get('reads', _NO_READS)}"
        self.code = _module(f"{self.name}_swap", f"import math\nimport torch\n{self.source}\n{self.tests}")
        self.call, self.has_settings, self.reads_alike = self.code.swap, self.code.has_settings, self.code.reads_alike
        if self.traced:  # beyond the recorded sizes a mask may be real, as that of a sliding window is
            self.model_reads_alike = _module(
                "model", f"import torch\n{self.traced.get('reads', _NO_READS)}"
            ).reads_alike
            recorded = limits | self.traced.get("limits", {})
            self.spare_limits = {n: (max(a, recorded[n][0]), min(b, recorded[n][1])) for n, (a, b) in limits.items()}

    def targets(self, modules: dict[str, torch.nn.Module]) -> list[torch.nn.Module]:
        alike = {name: module for name, module in modules.items() if type(module).__name__ == self.settings[0][0]}
        if all(name in alike for name in self.modules):
            return [alike[name] for name in self.modules]
        endings = tuple(f".{name}" if name else "" for name in self.modules)
        return [module for name, module in alike.items() if f".{name}".endswith(endings)]

    def fits(self, module: torch.nn.Module) -> bool:
        """Whether the modules inside are those that were recorded, set up alike, with no new hook or patch."""
        if _HOOKS._global_forward_hooks or _HOOKS._global_forward_pre_hooks:
            return False
        inside = _inside(module)
        for each in inside[1:]:
            if each._forward_hooks or each._forward_pre_hooks or each._backward_hooks or each._backward_pre_hooks:
                return False
        return self.has_settings(inside, _patched(inside)) and self.reads_alike(inside)

    def misfit(self, module: torch.nn.Module) -> str:
        """Why `fits` is false."""
        inside = _inside(module)
        names = [f"{type(module).__name__}.{name}".rstrip(".") for name, _ in module.named_modules()]
        hooked = [(n, getattr(m, k)) for n, m in zip(names[1:], inside[1:], strict=True) for k in _HOOK_KINDS]
        hooked += [("every module", _HOOKS._global_forward_hooks), ("every module", _HOOKS._global_forward_pre_hooks)]
        for name, hooks in hooked:
            for hook in hooks.values():
                called = f"{getattr(hook, '__module__', '')}.{getattr(hook, '__qualname__', type(hook).__name__)}"
                return f": {name} has the hook {called}, which the kernel would not call. Remove it to use the kernel"
        scope = vars(self.code) | {"inside": inside, "patched": _patched(inside)}
        for line in self.tests.splitlines():
            text = line.strip().removeprefix("and ")
            if ("inside[" in text or text.startswith("patched")) and not eval(text, scope):
                return ": `" + re.sub(r"inside\[(\d+)\]", lambda at: names[int(at[1])], text) + "` is false"
        return ""

    def failed_test(self, module: torch.nn.Module, given: dict[str, Any], limits: dict[str, tuple[int, int]]) -> str:
        """The first test of `source` that a call fails."""
        scope = {"math": math, "torch": torch, "self": module, "given": given, "limits": limits}
        for line in self.source.partition("    result = ")[0].strip().splitlines()[1:]:
            text = line.strip().removeprefix("and ")
            if " = " in text:
                exec(text, scope)
            elif text not in ("", "if not (", "):", "return None") and not eval(text, scope):
                for size, (least, most) in limits.items():
                    if text.startswith(f"limits[{size!r}]"):
                        return f": `{size}` is {scope[size]}, and was checked from {least} to {most}"
                if text.endswith("# the same code"):
                    return f": the module may run other code at { {size: scope[size] for size in limits} }"
                seen = {
                    name: tuple(each.shape) if torch.is_tensor(each) and not each.is_nested else type(each).__name__
                    for name, each in given.items()
                }
                return f": `{text}` is false for {seen}"
        return ""


def _inside(module: torch.nn.Module) -> list[torch.nn.Module]:
    """`module.modules()`, which takes several times as long because it also names them."""
    if torch.compiler.is_compiling():
        return list(module.modules())
    found: dict[torch.nn.Module, None] = {}
    waiting: list[Any] = [module]
    while waiting:
        if (each := waiting.pop()) is not None and each not in found:
            found[each] = None
            if each._modules:
                waiting += reversed(each._modules.values())
    return list(found)


def _patched(inside: list[torch.nn.Module]) -> list[bool]:
    found = []
    for each in inside:
        own = each.__dict__
        found.append((own[_EARLIER] if _EARLIER in own else own.get("forward")) is not None)
    return found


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
                is_usual = f"type(value := {read}) is {type(value).__name__}"  # far quicker than isinstance
                tests.append(f"({is_usual} or not isinstance(value, torch.Tensor)) and value == {value!r}")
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
    reason, first, is_eager = "", choices[0][0], not torch.compiler.is_compiling()
    if is_eager and _is_transformed():
        reason, choices = "torch.func, forward-mode AD and torch.jit cannot see into a kernel", ()
    for swap, classes in choices:
        if swap.fits(module):
            given, limits = _by_name(swap.signature, arguments, named), swap.limits
            if swap.traced and _is_traced() and _IN_RECORDED_CALL[0]:
                needed = {name: value for name, value in given.items() if name not in swap.traced["spare"]}
                given, limits = needed, swap.spare_limits if len(needed) < len(given) else limits
            fallbacks = swap.kernel.guarded.fallbacks if is_eager else 0
            try:
                found = swap.call(module, given, swap.kernel.run, limits, classes)
            except CallRefused as refused:
                reason = refused.args[0]
                continue
            if found is not None:
                if is_eager and swap.kernel.guarded.fallbacks == fallbacks:
                    CALLS[swap.name] += 1
                return found[0]
            reason = "the call is unlike those that were checked"
            if is_eager and swap.name not in _WARNED:
                reason += swap.failed_test(module, given, limits)
    if not reason:
        reason = "its layers, their settings, hooks or `forward` have changed"
        if is_eager and first.name not in _WARNED:
            reason += first.misfit(module)
    _report_fallback(first.name, reason)
    return earlier(module, *arguments, **named)


def _is_transformed() -> bool:
    is_forward_mode = torch.autograd.forward_ad._current_level >= 0
    return is_forward_mode or torch._C._are_functorch_transforms_active() or torch._C._is_tracing()


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _run_model(swap: ModuleSwap, earlier: Any, model: torch.nn.Module, arguments: Any, named: Any) -> Any:
    """A traced model may pass on a needless mask. That is known only for the recorded settings and kind of call."""
    if not _is_traced():
        return earlier(model, *arguments, **named)
    given = _by_name(swap.traced["signature"], arguments, named)
    described = {name: "a tensor" if isinstance(value, torch.Tensor) else value for name, value in given.items()}
    _IN_RECORDED_CALL[0] = described == swap.traced["arguments"] and swap.model_reads_alike(model)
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
vars(_place_refusal)["_dynamo_marked_constant"] = True


def _module(stem: str, source: str) -> Any:
    name = next(name for copy in itertools.count() if (name := f"_warplog_{stem}_{copy}") not in sys.modules)
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = path = f"{globals().get('__file__', 'assembled')}:{name}"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def _add_kernel(name: str, *, limits: dict[str, tuple[int, int]], calls: list[dict[str, Any]], export: str) -> None:
    OPERATORS[name] = _module(name, export)
    kernel = VouchedKernel(name)
    _SWAPS.extend(ModuleSwap(kernel, limits, call) for call in calls)
