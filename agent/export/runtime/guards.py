"""One call on real tensors: the kernel if the record vouches for it, and otherwise the reference."""

import contextlib
import functools
import inspect
import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from sandbox.signature import signature_of

from .constants import PreparedConstants
from .embedded import EmbeddedModules
from .gradients import UpstreamGuard, autocast_of, backward_repeats, under_autocast, with_reference_gradients
from .record import CheckedCalls, Sizes, example_of, overlaps_itself, parse_tensor
from .repeats import UNLIKE, is_flat, picker, repeat_of
from .trees import (
    ALIGNMENT,
    LeafPath,
    fingerprint,
    has_strides,
    is_captured,
    laid_out,
    leaves_of,
    span_of,
    storage_id,
    tensors_of,
    with_tensors,
)

_MOST_PLANS, _MOST_REPEATS = 4096, 8  # the latter for one shape of the first tensor
_WATCHED_CALLS = 3  # a kernel that has returned new memory so many times in a row is trusted to go on
IN_PLACE_GRADIENTS = "the function writes an argument, and gradients are needed"
TRANSFORMED = "torch.func, forward-mode AD and torch.jit cannot see into a kernel"


@dataclass
class CallPlan:
    """What to do with all calls of one fingerprint."""

    refusal: str = ""
    kernel: Any = None  # the module
    prepares: bool = False
    upstream: dict[Any, dict[int, UpstreamGuard]] = field(default_factory=dict)  # by the gradients needed, and output
    strides: list[Sizes] = field(default_factory=list)
    copies: bool = False
    written: list[int] = field(default_factory=list)  # positions among the call's tensors
    without_gradient: list[int] = field(default_factory=list)  # those that the kernel's own backward leaves out
    gpu: int | None = None
    autocast: bool = False
    has_run: bool = False
    may_return_input: bool | None = None  # as the reference does; None until the kernel has returned one
    calls_to_watch: int = _WATCHED_CALLS
    remembered: set[Any] = field(default_factory=set)  # the states of autograd in which it has a repeat


def _byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.data_ptr() + span_of(tensor) * tensor.element_size()


def _writes_overlap(tensors: list[torch.Tensor], written: list[int]) -> bool:
    storages = list(map(storage_id, tensors))
    for position in written:
        for other, storage in enumerate(storages):
            if storage == storages[position] and other != position:
                (start, end), (other_start, other_end) = _byte_range(tensors[position]), _byte_range(tensors[other])
                if start < other_end and other_start < end:
                    return True
    return False


def _held_elsewhere(outputs: list[torch.Tensor], inputs: list[torch.Tensor]) -> set[int]:
    """The storages that something else holds on to, such as a buffer that the kernel's next call will write again."""
    counts, given = Counter(map(storage_id, outputs)), set(map(storage_id, inputs))
    # One more reference is that of the storage's Python object.
    return {key for key, count in counts.items() if key not in given and torch._C._storage_Use_Count(key) > count + 1}


@contextlib.contextmanager
def _without_values(data: Any, tensors: list[torch.Tensor]) -> Iterator[Any]:
    """`data` with fake tensors. A block that fails, as when the reference looks at values, just ends."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    with contextlib.suppress(Exception), FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        yield with_tensors(data, (torch.empty(each.shape, dtype=each.dtype, device=each.device) for each in tensors))


def _takes_prepared(kernel: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError):
        return bool(inspect.signature(kernel.custom_kernel).bind("data", "prepared"))
    return False


class GuardedKernel:
    def __init__(
        self,
        record: dict[str, Any],
        source: str,
        modules: EmbeddedModules,
        reference: Callable[[Any], Any],
        written: Iterable[LeafPath],
    ) -> None:
        self.record, self.reference = record, reference
        self._source, self._modules, self._written = source, modules, set(written)
        names = record["arguments"]
        self._checked = CheckedCalls(record["calls"], names, record["sizes_vary"])
        self._constants = {name: names.index(name) for name in record["constants"]}
        self._gradients = {names.index(name) for name in record["gradients"]}
        self.prepared = PreparedConstants() if self._constants else None
        self._kernels: dict[torch.device, Any] = {}
        self._plans: dict[Any, CallPlan] = {}
        self._repeats: dict[Any, list[Callable[[Any], Any]]] = {}  # by the shape of the argument at `_first`
        self._first = 0
        self._results: dict[Any, Any] = {
            (repr(call["arguments"]), None): call["result"] for call in record["calls"] if "result" in call
        }
        self.fallbacks = 0

    @functools.cached_property
    def results_vary(self) -> bool:
        """Whether the result holds a plain value that may depend on the tensors' values, as a count or a flag does."""
        calls = [call for call in self.record["calls"] if "result" in call]
        seen = {(repr(call["arguments"]), repr(call["result"])) for call in calls}
        if len(seen) > len(dict(seen)):
            return True
        leaves = (text for call in calls for _, text in leaves_of(call["result"]))
        if all(text in (None, "None") or parse_tensor(text) for text in leaves):
            return False
        with contextlib.suppress(Exception), torch.device("meta"):  # reading a value raises here
            self.reference(example_of(calls[0]["arguments"], lambda shape, dtype, _: torch.empty(shape, dtype=dtype)))
            return False
        return True

    def kernel(self, device: torch.device) -> Any:
        """The kernel's module. Each device gets its own, since a kernel may keep a workspace."""
        if device not in self._kernels:
            with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext(), under_autocast(None):
                try:
                    self._kernels[device] = self._modules.run(
                        f"kernel_on_{device.type}{device.index or 0}", self._source
                    )
                except Exception as error:
                    self._kernels[device] = f"{type(error).__name__}: {error}"
        if isinstance(self._kernels[device], str):
            raise ImportError(f"the kernel cannot be loaded here ({self._kernels[device][:500]})")
        return self._kernels[device]

    def checked_device(self) -> torch.device:
        """The current device of the type that the kernel was checked on, if there is one."""
        on_gpu = self.record["architecture"] != "cpu" and torch.cuda.is_available()
        return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")

    def report_fallback(self, reason: str) -> None:
        name = self.record["name"]
        if os.environ.get("WARPLOG_STRICT", "0") not in ("", "0"):
            raise RuntimeError(f"{name} cannot use its kernel: {reason}. Without WARPLOG_STRICT it runs the reference")
        self.fallbacks += 1
        if self.fallbacks == 1:
            advice = "This warning comes once. WARPLOG_STRICT=1 makes each such call an error."
            warnings.warn(f"{name} runs the reference, not its kernel: {reason}. {advice}", stacklevel=2)

    def fall_back(self, reason: str, data: Any) -> Any:
        self.report_fallback(reason)
        return self.reference(data)

    def known_result(self, data: Any, autocast: Any) -> Any:
        """The signature of the result of a call that the judge or this process has made, or None."""
        return self._results.get((repr(signature_of(data)), autocast))

    def forget_plans(self) -> None:
        self._plans.clear()
        self._repeats.clear()

    def is_written(self, path: LeafPath) -> bool:
        return path[:1] in self._written or path in self._written

    def has_gradient(self, path: LeafPath) -> bool:
        return path[0] in self._gradients

    def call(self, data: Any, site: int = 0, given: Any = None) -> Any:
        """`site` is the place of a call in compiled code, and `given` its data before it was detached."""
        try:
            repeats = () if site else self._repeats.get(data[self._first].shape, ())
        except (AttributeError, LookupError, RuntimeError, TypeError):  # no plain tensor is there
            repeats = ()
        for repeat in repeats:
            if (result := repeat(data)) is not UNLIKE:
                return result

        tensors: list[torch.Tensor] = []
        try:
            key: Any = fingerprint(data, tensors)
        except RuntimeError:
            return self.fall_back("an argument is a sparse or nested tensor", data)
        autocast = autocast_of(tensors[0].device.type) if torch._C._is_any_autocast_enabled() and tensors else None
        plan = self._plans.get((key, autocast))
        if plan is not None and plan.has_run:
            return self._run(plan, data, tensors, site, given)

        if len(self._plans) >= _MOST_PLANS:
            self.forget_plans()
            self._results = dict(list(self._results.items())[: len(self.record["calls"])])
        plan = self._plans[key, autocast] = plan or self._plan(data, tensors, bool(autocast))
        result = self._run(plan, data, tensors, site, given)
        self._results[repr(signature_of(data)), autocast] = signature_of(result)
        plan.has_run |= bool(plan.refusal)
        return result

    def _plan(self, data: Any, tensors: list[torch.Tensor], autocast: bool) -> CallPlan:
        strides = self.place_refusal(tensors) or self._checked.strides_for(signature_of(data))
        if isinstance(strides, str):
            return CallPlan(refusal=strides)
        pairs = list(zip(tensors, strides, strict=True))
        if any(overlaps_itself(t.shape, s) and (not has_strides(t, s)) for t, s in pairs):
            return CallPlan(
                refusal="the kernel was checked with an expanded tensor, and this one is laid out otherwise"
            )
        if autocast and not self._ignores_autocast(data, tensors):
            return CallPlan(refusal="autocast may change the dtype of the result")
        try:
            kernel = self.kernel(tensors[0].device)
        except ImportError as error:
            return CallPlan(refusal=str(error))
        paths = [path for path, leaf in leaves_of(data) if isinstance(leaf, torch.Tensor)]
        return CallPlan(
            kernel=kernel,
            prepares=bool(self._constants) and _takes_prepared(kernel),
            strides=strides,
            copies=any(t.is_complex() or t.is_neg() or not has_strides(t, wanted) for t, wanted in pairs),
            written=[position for position, path in enumerate(paths) if self.is_written(path)],
            without_gradient=[position for position, path in enumerate(paths) if not self.has_gradient(path)],
            gpu=tensors[0].device.index if tensors[0].is_cuda else None,
            autocast=autocast,
        )

    def place_refusal(self, tensors: list[torch.Tensor]) -> str:
        record, devices = self.record, {tensor.device for tensor in tensors}
        if not record["calls"]:
            return record["unchecked"]
        if any(
            type(each) not in (torch.Tensor, torch.nn.Parameter) or each.layout != torch.strided for each in tensors
        ):
            return "an argument is a sparse tensor or a subclass of Tensor"
        if len(devices) != 1:
            return "the call's tensors are not all on one device"
        device = devices.pop()
        place = "sm_{}{}".format(*torch.cuda.get_device_capability(device)) if device.type == "cuda" else device.type
        if place != record["architecture"]:
            return f"the kernel was checked on {record['architecture']}, and the tensors are on {place}"
        if record["interpreted"] and os.environ.get("TRITON_INTERPRET") != "1":
            return "on a CPU the kernel runs only in Triton's interpreter (TRITON_INTERPRET=1)"
        return ""

    def _ignores_autocast(self, data: Any, tensors: list[torch.Tensor]) -> bool:
        """Whether the reference returns the same dtypes as it does without autocast."""
        dtypes = []
        with _without_values(data, tensors) as fake:
            for autocast in (autocast_of(tensors[0].device.type), None):
                with under_autocast(autocast):
                    dtypes.append([output.dtype for output in tensors_of(self.reference(fake))])
        return len(dtypes) == 2 and dtypes[0] == dtypes[1]

    def _borrowed_inputs(self, plan: CallPlan, data: Any, tensors: list[torch.Tensor], result: Any) -> set[int]:
        """The storages of inputs that the kernel returns where the reference does not. The caller may write to them."""
        read = set(map(storage_id, tensors)) - {storage_id(tensors[position]) for position in plan.written}
        borrowed = read.intersection(map(storage_id, tensors_of(result)))
        if borrowed and plan.may_return_input is None:
            plan.may_return_input = False
            with _without_values(data, tensors) as fake:
                returned = list(map(storage_id, tensors_of(self.reference(fake))))
                plan.may_return_input = any(storage_id(each) in returned for each in tensors_of(fake))
        return set() if plan.may_return_input else borrowed

    def _run(self, plan: CallPlan, data: Any, tensors: list[torch.Tensor], site: int, given: Any) -> Any:
        if plan.refusal:
            return self.fall_back(plan.refusal, data)
        if plan.written and _writes_overlap(tensors, plan.written):
            return self.fall_back("an argument that is written shares its memory with another", data)
        if not (torch.is_grad_enabled() and torch._C._any_requires_grad(tensors)):
            return self._launch(plan, data, tensors, site, given)
        if any(tensors[position].requires_grad for position in plan.written):
            return self.fall_back(IN_PLACE_GRADIENTS, data)
        if not any(tensors[position].requires_grad for position in plan.without_gradient):
            return self._launch(plan, data, tensors, site, given, trains=True)
        if plan.written:
            return self.fall_back(IN_PLACE_GRADIENTS, data)
        return with_reference_gradients(
            lambda: self._launch(plan, data, tensors, site, given), self.reference, data, tensors
        )

    def _launch(
        self, plan: CallPlan, data: Any, tensors: list[torch.Tensor], site: int, given: Any, trains: bool = False
    ) -> Any:
        if plan.gpu is not None and plan.gpu != torch._C._cuda_getDevice():
            with torch.cuda.device(plan.gpu):
                return self._launch(plan, data, tensors, site, given, trains)
        used, laid, addresses = data, tensors, 0
        for tensor in tensors:
            addresses |= tensor.data_ptr()
        if plan.copies or addresses % ALIGNMENT:
            if any(each.data_ptr() % ALIGNMENT and 0 in s for each, s in zip(tensors, plan.strides, strict=True)):
                return self.fall_back("an expanded tensor is misaligned", data)
            laid = list(map(laid_out, tensors, plan.strides))
            used = with_tensors(data, iter(laid))
        try:
            if plan.autocast:
                with under_autocast(None):
                    result = self._call_kernel(plan, given or data, used, site)
            else:
                result = self._call_kernel(plan, given or data, used, site)
        except Exception as error:
            if plan.has_run or plan.written or is_captured(tensors) or isinstance(error, torch.OutOfMemoryError):
                raise
            plan.refusal = f"the kernel raised {type(error).__name__}: {str(error)[:500]}"
            return self.fall_back(plan.refusal, data)
        plan.has_run = True

        if borrowed := (trains or plan.calls_to_watch) and self._borrowed_inputs(plan, data, laid, result):
            result = with_tensors(result, (t.clone() if storage_id(t) in borrowed else t for t in tensors_of(result)))
        if trains:
            self._guard_backward(plan, self._upstream_guards(plan, data, tensors), data, result)
        elif plan.calls_to_watch:
            outputs = [each if any(each is t for t in laid) else each.detach() for each in tensors_of(result)]
            result = with_tensors(result, iter(outputs))
            kept = _held_elsewhere(outputs, laid)
            plan.calls_to_watch = _WATCHED_CALLS if kept or borrowed else plan.calls_to_watch - 1
            result = with_tensors(result, (each.clone() if storage_id(each) in kept else each for each in outputs))
        for position in plan.written:
            original, stand_in = tensors[position], laid[position]
            if stand_in is original:
                torch.autograd.graph.increment_version(original)  # a write through a pointer leaves it as it was
            else:
                original.copy_(stand_in)
                result = with_tensors(result, iter([original if t is stand_in else t for t in tensors_of(result)]))
        if laid is tensors and not site and not borrowed and (trains or not plan.calls_to_watch):
            self._remember(plan, data, tensors, trains)
        return result

    def _remember(self, plan: CallPlan, data: Any, tensors: list[torch.Tensor], trains: bool) -> None:
        """Let later calls like this one pass most of the guards at once."""
        state = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), *[each.requires_grad for each in tensors]
        if state in plan.remembered or not is_flat(data):
            return
        plan.remembered.add(state)
        launch = custom_kernel = plan.kernel.custom_kernel
        if plan.prepares and self.prepared:
            constants = picker([at for at in self._constants.values() if isinstance(data[at], torch.Tensor)])
            if any(each.is_inference() for each in constants(data)):
                return
            recent, names, get, layout = self.prepared.recent, self._constants_of, self.prepared.get, object()

            def launch(data: Any) -> Any:
                if plan.gpu is not None and torch.cuda.is_current_stream_capturing():
                    return UNLIKE
                key: tuple[Any, ...] = (layout,)
                for each in constants(data):
                    key += each.untyped_storage()._cdata, each.data_ptr(), each._version
                if (prepared := recent.get(key, UNLIKE)) is UNLIKE:
                    prepared = recent[key] = get(plan.kernel.prepare, names(data), names(data), 0)
                return custom_kernel(data, prepared)

        if trains:
            forward, guards = launch, self._upstream_guards(plan, data, tensors)

            def launch(data: Any) -> Any:
                result = forward(data)
                self._guard_backward(plan, guards, data, result)
                return result

        self._first = next(at for at, item in enumerate(data) if item is tensors[0])
        repeats = self._repeats.setdefault(tensors[0].shape, [])
        if len(repeats) < _MOST_REPEATS:
            with contextlib.suppress(AttributeError, TypeError):  # another torch may lack TensorGuards
                repeats.append(repeat_of(data, plan.written, launch))

    def _upstream_guards(self, plan: CallPlan, data: Any, tensors: list[torch.Tensor]) -> dict[int, UpstreamGuard]:
        needs = tuple([tensor.requires_grad for tensor in tensors])  # the kernel may branch on them
        if needs not in plan.upstream:
            pairs, device = zip(tensors, plan.strides, strict=True), tensors[0].device
            outline = with_tensors(data, (t.new_empty_strided(t.shape, s, device="meta") for t, s in pairs))

            def forward(drawn: Any) -> Any:
                with torch.no_grad():
                    prepared = [plan.kernel.prepare(self._constants_of(drawn))] if plan.prepares else []
                return plan.kernel.custom_kernel(drawn, *prepared)

            repeats = functools.cache(lambda: backward_repeats(forward, outline, needs, device))
            plan.upstream[needs] = defaultdict(lambda: UpstreamGuard(repeats, self.record["overwrites_upstream"]))
        return plan.upstream[needs]

    def _guard_backward(self, plan: CallPlan, guards: dict[int, UpstreamGuard], data: Any, result: Any) -> None:
        if isinstance(result, torch.Tensor):
            nodes: Any = (result.grad_fn,)
        else:
            is_plain = type(result) is tuple and {*map(type, result)} == {torch.Tensor}
            nodes = {output.grad_fn: None for output in (result if is_plain else tensors_of(result))}
        for position, node in enumerate(nodes):
            if node is not None:
                node.register_prehook(guards[position])
                if plan.prepares:  # what `prepare` made may be a view of a constant
                    node.metadata["constants"] = [t.untyped_storage() for t in tensors_of(self._constants_of(data))]

    def _constants_of(self, data: Any) -> dict[str, Any]:
        return {name: data[at] for name, at in self._constants.items()}

    def _call_kernel(self, plan: CallPlan, given: Any, used: Any, site: int) -> Any:
        if self.prepared is None or not plan.prepares:
            return plan.kernel.custom_kernel(used)
        constants = self._constants_of(given)
        laid = constants if used is given else self._constants_of(used)
        return plan.kernel.custom_kernel(used, self.prepared.get(plan.kernel.prepare, constants, laid, site))
