"""The guarded kernel as operators of `torch.library`, for `torch.compile` and whatever else traces a model.

An operator is opaque, and runs the guards itself on the real tensors. So one compiled graph is right for every size.
All have the arguments (tensors, ints, floats, form), where `form` is JSON that puts the others back together.
"""

import collections
import contextlib
import contextvars
import functools
import itertools
import json
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch

from .constants import MOST_CHANGES
from .gradients import autocast_of, is_transformed, reference_gradients, under_autocast
from .guards import IN_PLACE_GRADIENTS, TRANSFORMED, GuardedKernel
from .record import example_of
from .trees import leaves_of, tensors_of, unshared, with_tensors

ARGUMENTS = "Tensor[] tensors, SymInt[] ints, float[] floats, str form"
_IN_PLACE_RESULTS = 6  # an operator that writes an argument cannot return a list, so it returns so many, some empty
_EAGER_KEYS = functools.reduce(
    lambda keys, name: keys.add(getattr(torch._C.DispatchKey, name)),
    (
        *("ADInplaceOrView", "Conjugate", "Negative", "ZeroTensor", "FuncTorchGradWrapper", "FuncTorchBatched"),
        *("FuncTorchVmapMode", "FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode"),
    ),
    torch._C.DispatchKeySet(torch._C.DispatchKey.AutogradFunctionality),
)


def while_tracing(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, which takes seconds to import: Dynamo runs it in place of tracing it."""
    function._dynamo_marked_constant = True
    return function


def take_apart(tree: Any, found: dict[str, list[Any]]) -> tuple[Any, ...]:
    """An outline of `tree` in constants. Its tensors and numbers are added to `found`."""
    if tree is None or isinstance(tree, (bool, str)):
        return ("value", tree)
    if isinstance(tree, torch.dtype):
        return ("dtype", str(tree)[len("torch.") :])
    if isinstance(tree, (tuple, list)) and not hasattr(tree, "_fields"):
        return ("list" if isinstance(tree, list) else "tuple", *[take_apart(item, found) for item in tree])
    if isinstance(tree, dict):
        return ("dict", tuple(tree.keys()), *[take_apart(item, found) for item in tree.values()])
    if isinstance(tree, torch.Tensor):
        kind = "tensor"
    else:
        kind = "int" if isinstance(tree, (int, torch.SymInt)) else "float" if isinstance(tree, float) else "other"
    found[kind].append(tree)
    return (kind, len(found[kind]) - 1)


def put_together(outline: Any, found: dict[str, Any]) -> Any:
    kind = outline[0]
    if kind in ("tuple", "list"):
        items = [put_together(item, found) for item in outline[1:]]
        return tuple(items) if kind == "tuple" else items
    if kind == "dict":
        return {key: put_together(outline[2 + index], found) for index, key in enumerate(outline[1])}
    if kind == "dtype":
        return getattr(torch, outline[1])
    return outline[1] if kind == "value" else found[kind][outline[1]]


def _result_outline(tree: Any, positions: dict[Any, int], path: Any = ()) -> tuple[Any, ...]:
    if isinstance(tree, tuple | list):
        items = (_result_outline(item, positions, (*path, index)) for index, item in enumerate(tree))
        return ("list" if isinstance(tree, list) else "tuple", *items)
    if isinstance(tree, dict):
        return ("dict", tuple(tree), *(_result_outline(tree[key], positions, (*path, str(key))) for key in tree))
    if isinstance(tree, torch.Tensor):
        return ("tensor", positions[path])
    return ("value", int(tree) if isinstance(tree, torch.SymInt) else tree)


@functools.lru_cache(maxsize=4096)
def read_form(form: str) -> dict[str, Any]:
    read = json.loads(form)
    return read | {"autocast": read["autocast"] and tuple(read["autocast"])}


def data_of(tensors: Any, ints: Any, floats: Any, form: str) -> Any:
    return put_together(read_form(form)["outline"], {"tensor": tensors, "int": ints, "float": floats})


def no_gradient(numbers: list[Any]) -> list[None] | None:
    """Autograd takes an empty list for a list of tensors."""
    return None if numbers else []


@contextlib.contextmanager
def autograd_allowed() -> Iterator[None]:
    """The dispatcher runs an operator with autograd and torch.func switched off, but the code in it may use them."""
    included, excluded = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    with torch._C._ForceDispatchKeyGuard(included, excluded - _EAGER_KEYS), torch.no_grad():
        yield


@contextlib.contextmanager
def _lenient(tensor: torch.Tensor) -> Iterator[None]:
    """Let the reference use real tensors of its own among fake ones, and numbers that depend on values."""
    mode = getattr(tensor, "fake_mode", None)
    with contextlib.ExitStack() as stack:
        if mode is not None:
            stack.callback(setattr, mode, "allow_non_fake_inputs", mode.allow_non_fake_inputs)
            mode.allow_non_fake_inputs = True
            if mode.shape_env is not None:
                stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        yield


def _warms_a_graph_up(device: torch.device) -> bool:
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    try:
        manager = trees and trees.get_manager(device.index, create_if_none_exists=False)
    except AssertionError:  # some releases know their graphs only on the thread that imported them
        return False
    return bool(manager and manager.in_warmup and not torch.cuda.is_current_stream_capturing())


class LibraryOperators:
    def __init__(self, guarded: GuardedKernel, name: str) -> None:
        self.guarded, self.name = guarded, name
        self.library = torch.library.Library("warplog", "FRAGMENT")
        self.own_backward: Any = None
        self._outlines: dict[str, tuple[Any, ...]] = {}  # of the latest result, by form
        self._returned: dict[str, tuple[tuple[int, int], ...]] = {}  # which outputs are which written arguments
        self._sites = itertools.count(1)
        self._constants = tuple(guarded.record["arguments"].index(name) for name in guarded.record["constants"])
        self._watch = guarded.prepared.watch if guarded.prepared else None
        # A replay runs no Python. So with `prepare`, only the operators for watched constants may be in a graph.
        self._plain, self._in_place = self._pair("", is_stateful=self._watch is not None)
        if self._watch is not None:
            self._watched_plain, self._watched_in_place = self._pair("_watched", is_stateful=False)

    def _pair(self, suffix: str, *, is_stateful: bool) -> tuple[Any, Any]:
        plain = self.define(suffix, f"({ARGUMENTS}) -> Tensor[]", self.run, self.fake, is_stateful)
        torch.library.register_autograd(plain, self._backward, setup_context=self._save, lib=self.library)
        schema = f"(Tensor(a!)[] written, {ARGUMENTS}) -> ({', '.join(['Tensor'] * _IN_PLACE_RESULTS)})"
        run, fake = self._padded(self.run), self._padded(self.fake)
        return plain, self.define(f"{suffix}_in_place", schema, run, fake, is_stateful)

    def define(self, suffix: str, schema: str, run: Any, fake: Any, is_stateful: bool) -> Any:
        tags = [torch.Tag.pt2_compliant_tag, *([torch.Tag.cudagraph_unsafe] if is_stateful else [])]
        self.library.define(self.name + suffix + schema, tags=tags)
        self.library.impl(self.name + suffix, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"warplog::{self.name}{suffix}", fake, lib=self.library)
        return getattr(torch.ops.warplog, self.name + suffix).default

    def __call__(self, data: Any) -> Any:
        """Dynamo traces this."""
        operator, arguments = self.select(data)
        if operator is None:
            return self.guarded.reference(data)
        outputs = list(operator(*arguments))
        outline, returned = self._outline(arguments[-1])
        for position, written in returned:
            outputs[position] = arguments[0][written]
        return put_together(outline, {"tensor": outputs})

    def select(self, data: Any) -> tuple[Any, tuple[Any, ...]]:
        """The operator for a call and its arguments, or None where the reference has to be traced."""
        found: dict[str, list[Any]] = {"tensor": [], "int": [], "float": [], "other": []}
        outline, tensors = take_apart(data, found), found["tensor"]
        needs = tuple([tensor.requires_grad and torch.is_grad_enabled() for tensor in tensors])
        device_type = tensors[0].device.type if tensors and not found["other"] else ""
        route, form, written = self._route(outline, needs, device_type, torch.compiler.is_compiling())
        is_watched = not any(needs) and self._is_watched(data)
        if route == "in place":
            read = [tensor for position, tensor in enumerate(tensors) if position not in written]
            operator = self._watched_in_place if is_watched else self._in_place
            return operator, ([tensors[at] for at in written], read, found["int"], found["float"], form)
        plain = self._watched_plain if is_watched else self._plain
        operator = self.own_backward.forward if route == "own backward" else plain if route else None
        return operator, (tensors, found["int"], found["float"], form)

    def _is_watched(self, data: Any) -> bool:
        """Whether the compiled code will be dropped if the constants change. An exported program keeps no guards."""
        if self._watch is None or not torch.compiler.is_dynamo_compiling() or self._is_exporting():
            return False
        found: dict[str, list[Any]] = {"tensor": [], "int": [], "float": [], "other": []}
        take_apart([data[at] for at in self._constants], found)
        for tensor in found["tensor"]:  # a graph works on copies of other tensors, which have no history
            if not isinstance(tensor, torch.nn.Parameter):
                return False
        return self._watch.changes < MOST_CHANGES

    @while_tracing
    def _is_exporting(self) -> bool:
        return torch.compiler.is_exporting()  # traced, this is always true in torch 2.11

    @while_tracing
    def _route(
        self, outline: Any, needs: tuple[bool, ...], device_type: str, is_compiling: bool
    ) -> tuple[str, str, tuple[int, ...]]:
        """`is_compiling` comes from traced code: asked here, torch 2.11 would say no."""
        guarded, marker = self.guarded, object()
        obstacles = {
            "an operator takes only tensors and plain values in tuples, lists and dicts": not device_type,
            "a plain value in the result depends on the tensors' values": guarded.results_vary,
            TRANSFORMED: is_transformed(),
        }
        if reason := next(filter(obstacles.get, obstacles), None):
            guarded.report_fallback(reason)
            return "", "", ()
        numbers: dict[int, int] = collections.defaultdict(int)
        blanks = {"tensor": [marker] * len(needs), "int": numbers, "float": numbers}
        paths = [path for path, leaf in leaves_of(put_together(outline, blanks)) if leaf is marker]
        written = tuple(position for position, path in enumerate(paths) if guarded.is_written(path))
        if written and any(needs):
            guarded.report_fallback(IN_PLACE_GRADIENTS)
            return "", "", ()
        site = next(self._sites) if guarded.prepared and is_compiling else 0
        form = {"outline": outline, "autocast": autocast_of(device_type), "site": site, "written": written}
        if any(needs) and all(map(guarded.has_gradient, itertools.compress(paths, needs))):
            return "own backward", json.dumps(form | {"needs": needs, "saved": self.own_backward.saved()}), ()
        return "in place" if written else "plain", json.dumps(form), written

    @while_tracing
    def _outline(self, form: str) -> tuple[Any, ...]:
        return self._outlines[form], self._returned.get(form, ())

    def results(self, result: Any, form: str) -> list[torch.Tensor]:
        """The tensors of `result`. How to put them together again is noted."""
        found = {path: leaf for path, leaf in leaves_of(result, by_name=True) if isinstance(leaf, torch.Tensor)}
        self._outlines[form] = _result_outline(result, {path: position for position, path in enumerate(found)})
        return list(found.values())

    def run(self, tensors: list[torch.Tensor], ints: Any, floats: Any, form: str) -> list[torch.Tensor]:
        read = read_form(form)
        if tensors[0].is_cuda and _warms_a_graph_up(tensors[0].device):
            self._rehearse(tensors, ints, floats, form)
        with autograd_allowed(), under_autocast(read["autocast"]):
            result = self.guarded.call(data_of(tensors, ints, floats, form), read["site"])
            outputs = [output.detach() if output.requires_grad else output for output in self.results(result, form)]
            return unshared(outputs, tensors)

    def _rehearse(self, tensors: list[torch.Tensor], ints: Any, floats: Any, form: str) -> None:
        """Make the call on another thread first, so that what `prepare` or the kernel keeps is not in the graph's pool.

        While torch.compile warms a CUDA graph up, all that this thread allocates comes from a pool that it overwrites.
        """
        read, stream = read_form(form), torch.cuda.current_stream(tensors[0].device)

        def call() -> None:
            with contextlib.suppress(Exception), torch.cuda.stream(stream), torch.no_grad():  # the real call reports it
                stream.synchronize()  # this also gives the thread its CUDA context
                spare = [each.clone() if at in read["written"] else each for at, each in enumerate(tensors)]
                with under_autocast(read["autocast"]):
                    self.guarded.call(data_of(spare, ints, floats, form), read["site"])

        context = contextvars.copy_context()  # Triton's allocator is in it, and loading the kernel may set that
        thread = threading.Thread(target=context.run, args=(call,))
        thread.start()
        thread.join()
        for variable, value in context.items():
            variable.set(value)

    def fake(self, tensors: list[torch.Tensor], ints: Any, floats: Any, form: str) -> list[torch.Tensor]:
        """The result's shapes: those of a known call, or else from the reference, on tensors without values."""
        from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

        first, autocast, written = tensors[0], read_form(form)["autocast"], read_form(form)["written"]
        data = data_of(tensors, ints, floats, form)
        with contextlib.suppress(Exception), _lenient(first), autograd_allowed(), under_autocast(autocast):
            if (known := self.guarded.known_result(data, autocast)) is None or written:
                copies = [tensor.clone() for tensor in tensors]
                result = self.guarded.reference(with_tensors(data, iter(copies)))
                pairs = itertools.product(enumerate(tensors_of(result, by_name=True)), enumerate(written))
                self._returned[form] = tuple((i, j) for (i, output), (j, at) in pairs if output is copies[at])
                if not has_free_unbacked_symbols(tensors_of(result)) or has_free_unbacked_symbols(tensors):
                    return [first.new_empty(each.shape, dtype=each.dtype) for each in self.results(result, form)]
        if known is None:
            fixed = [each.new_empty_strided([*map(int, each.shape)], [*map(int, each.stride())]) for each in tensors]
            known = self.guarded.known_result(data_of(fixed, [*map(int, ints)], floats, form), autocast)
        if known is None:
            raise RuntimeError(
                f"the reference of {self.guarded.record['name']} does not run on tensors without values, so the shape "
                "of its result is unknown. Call it once with these arguments before you compile it"
            )
        return self.results(example_of(known, lambda shape, dtype, _: first.new_empty(shape, dtype=dtype)), form)

    def _padded(self, function: Any) -> Any:
        def in_place(written: list[torch.Tensor], read: list[torch.Tensor], ints: Any, floats: Any, form: str) -> Any:
            tensors = list(read)
            for position, tensor in zip(read_form(form)["written"], written, strict=True):
                tensors.insert(position, tensor)
            outputs = function(tensors, ints, floats, form)
            if len(outputs) > _IN_PLACE_RESULTS:
                raise RuntimeError(f"to be compiled, a function that writes may return {_IN_PLACE_RESULTS} tensors")
            return (*outputs, *(written[0].new_empty(0) for _ in range(_IN_PLACE_RESULTS - len(outputs))))

        return in_place

    @staticmethod
    def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        tensors, *ctx.rest = inputs
        ctx.needs = [tensor.requires_grad for tensor in tensors]
        ctx.save_for_backward(*tensors)

    def _backward(self, ctx: Any, upstream: list[torch.Tensor]) -> tuple[Any, ...]:
        ints, floats, form = ctx.rest

        def again(tensors: list[torch.Tensor]) -> Any:
            with under_autocast(read_form(form)["autocast"]):
                return self.guarded.reference(data_of(tensors, ints, floats, form))

        gradients = reference_gradients(again, ctx.saved_tensors, ctx.needs, upstream)
        return gradients, no_gradient(ints), no_gradient(floats), None
