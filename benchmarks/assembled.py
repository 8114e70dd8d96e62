"""An assembled model against eager, torch.compile and the file's PEERS, in one run. It imports nothing of Warplog's.

    python benchmarks/assembled.py MODEL.py fast.py [--small] [--no-compile] [--training]

Each step is timed on the host's clock, from its call until the device is idle. It prints a line for each way to run the
model, and a JSON summary last. WARPLOG_STRICT=1 makes it fail if any call falls back from its kernel.
"""

import argparse
import copy
import importlib.util
import inspect
import itertools
import json
import statistics
import sys
import time
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

_WARM_UP, _ROUNDS = 3, 15
_GRAPHS = "torch.compile with CUDA graphs"  # mode="reduce-overhead"
_CAPTURED = "torch.compile, captured"  # the whole step in one torch.cuda.graph, as `agent assemble` times it
_GRAPHS_HELP_MS = 40  # a longer eager step is not held up by its launches
_EQUAL_WORK = {4: 1e-4, 2: 5e-2}  # the error allowed, by the size of the model's narrowest floats
Settings = list[tuple[Any, str, Any]]  # an owner, an attribute and its value


def imported(path: Path) -> Any:
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def draw(file: Any, shape: dict[str, Any], model: torch.nn.Module, device: torch.device) -> Any:
    offered, wanted = {"seed": 0, "device": device, "model": model}, inspect.signature(file.generate_input).parameters
    with device, torch.no_grad():
        drawn = file.generate_input(**shape, **{name: offered[name] for name in wanted if name in offered})
    return tree_map_only(
        torch.Tensor, lambda tensor: tensor.to(device), dict(drawn) if hasattr(drawn, "keys") else drawn
    )


class Inputs:
    """The same inputs for every step, which may write them. Tensors stay where they are, as CUDA graphs need."""

    def __init__(self, drawn: Any) -> None:
        self._drawn, memo = drawn, dict[int, Any]()
        copy.deepcopy(drawn, memo)
        self._pairs = [(each, memo[id(each)]) for each in memo.get(id(memo), ()) if torch.is_tensor(each)]

    def fresh(self) -> tuple[Any, dict[str, Any]]:
        for drawn, used in self._pairs:
            used.untyped_storage().copy_(drawn.untyped_storage())
        inputs = copy.deepcopy(self._drawn, {id(drawn): used for drawn, used in self._pairs})
        if isinstance(inputs, dict):
            return (), inputs
        return inputs if isinstance(inputs, tuple | list) else [inputs], {}


def exchange(settings: Settings) -> Settings:
    """Put `settings` in force, and return those that they replace."""
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in settings]
    for owner, name, value in settings:
        setattr(owner, name, value)
    return before


def peer_of(model: torch.nn.Module, patch: Callable[[Any], Any]) -> tuple[torch.nn.Module, Settings]:
    """A patched copy, and what the patch set for the whole process, which is undone. Liger replaces globals."""
    classes = {type(module) for module in model.modules()}
    owners = [*classes, *{sys.modules[each.__module__] for each in classes}, torch.nn.functional]
    before = [(owner, name, value) for owner in owners for name, value in vars(owner).items()]
    flags = [(owner, "allow_tf32", False) for owner in (torch.backends.cuda.matmul, torch.backends.cudnn)]
    try:
        made = patch(own := copy.deepcopy(model))
    finally:
        changed = [(owner, name, value) for owner, name, value in before if vars(owner).get(name) is not value]
        settings = exchange([*changed, *(flag for flag in flags if flag[0].allow_tf32)])
    return own if made is None else made, settings


@dataclass
class Side:
    """One model in one mode."""

    model: torch.nn.Module
    run: Callable[..., Any]
    settings: Settings
    times: list[float] = field(default_factory=list)
    peak_bytes: int = 0

    def step(self, inputs: Inputs) -> list[torch.Tensor]:
        """The step's outputs and gradients."""
        on_gpu = torch.cuda.is_available()
        (given, named), device = inputs.fresh(), torch.cuda if on_gpu else torch.cpu
        before = exchange(self.settings)
        try:
            if on_gpu:
                torch.compiler.cudagraph_mark_step_begin()
                torch.cuda.reset_peak_memory_stats()
                others = torch.cuda.memory_allocated() - sum(weight.nbytes for weight in self.model.parameters())
            device.synchronize()
            started = time.perf_counter()
            result = self.run(self.model, *given, **named)
            device.synchronize()
            self.times.append((time.perf_counter() - started) * 1000)
            self.peak_bytes = torch.cuda.max_memory_allocated() - others if on_gpu else 0
            leaves = [*tree_leaves(result), *(weight.grad for weight in self.model.parameters())]
            return [leaf.detach() for leaf in leaves if torch.is_tensor(leaf)]
        finally:
            exchange(before)
            self.model.zero_grad()


class Captured:
    """A step that is warmed up twice, and then replayed on the same tensors."""

    def __init__(self, run: Callable[..., Any]) -> None:
        self._run, self._calls, self._graph, self._stream = run, 0, torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def __call__(self, *given: Any, **named: Any) -> Any:
        self._calls += 1
        if self._calls <= _WARM_UP:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):  # this also gives the stream back after a failed capture
                self._result = self._warm_or_capture(given, named)
            torch.cuda.current_stream().wait_stream(self._stream)
        if self._calls >= _WARM_UP:
            self._graph.replay()
        return self._result

    def _warm_or_capture(self, given: Any, named: Any) -> Any:
        if self._calls == _WARM_UP:
            with torch.cuda.graph(self._graph, stream=self._stream):
                return self._run(*given, **named)
        torch.cuda.set_sync_debug_mode("error" if self._calls > 1 else "default")  # a wait would break the capture
        try:
            return self._run(*given, **named)
        finally:
            torch.cuda.set_sync_debug_mode("default")


def in_mode(run: Any, mode: str) -> Callable[..., Any]:
    if mode == "eager":
        return run
    torch._dynamo.config.recompile_limit = 64  # after a graph break, all the sides share the model's code
    # torch.compile keeps its graphs with a function's code, and would try the other sides' guards in every step.
    own = types.FunctionType(run.__code__.replace(), run.__globals__, run.__name__, run.__defaults__, run.__closure__)
    own.__kwdefaults__ = run.__kwdefaults__
    compiled = torch.compile(own, dynamic=False, mode="reduce-overhead" if mode == _GRAPHS else None)
    return Captured(compiled) if mode == _CAPTURED else compiled


def difference(got: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    """The relative L2 difference of the first output, or of all the others together if that is larger."""
    squares = [
        ((ours.float() - right.float()).norm().item() ** 2, right.float().norm().item() ** 2)
        for ours, right in zip(got, expected, strict=True)
    ]
    errors = [sum(a for a, _ in part) / (sum(b for _, b in part) or 1) for part in (squares[:1], squares[1:])]
    return torch.tensor(errors).max().sqrt().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("assembled", type=Path)
    parser.add_argument("--small", action="store_true", help="use the first of TEST_SHAPES")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    parser.add_argument("--training", action="store_true", help="the step has a backward pass")
    arguments = parser.parse_args()
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    file, fast = imported(arguments.model), imported(arguments.assembled)
    torch.manual_seed(0)
    original = file.load_model().to(device)
    shape = (file.TEST_SHAPES if arguments.small else file.SHAPES)[0]
    inputs = Inputs(draw(file, shape, original, device))
    run = getattr(file, "run", lambda model, *given, **named: model(*given, **named))
    models: dict[str, tuple[torch.nn.Module, Settings]] = {"": (original, [])}
    models["assembled"], left_out = (fast.apply(copy.deepcopy(original)), []), {}
    for name, patch in getattr(file, "PEERS", {}).items():
        try:
            models[f"peer {name}"] = peer_of(original, patch)
        except Exception as error:
            left_out[f"peer {name}"] = f"{type(error).__name__}: {error}"

    torch.set_grad_enabled(arguments.training)
    probe, modes = Side(original, run, []), ["eager"] if arguments.no_compile else ["eager", "torch.compile"]
    for _ in range(_WARM_UP):
        expected = [each.clone() for each in probe.step(inputs)]
    if device.type == "cuda" and not arguments.no_compile and min(probe.times) < _GRAPHS_HELP_MS:
        modes += [_GRAPHS] if arguments.training else [_GRAPHS, _CAPTURED]
    sides, errors = {}, {}
    # Captures come last: "reduce-overhead" frees cuBLAS's workspaces as it warms up, and a graph holds their addresses.
    for mode, (owner, (model, settings)) in itertools.product(modes, models.items()):
        name = f"{owner}, {mode}".removeprefix(", ").removesuffix(", eager")
        side = Side(model, in_mode(run, mode), settings)
        try:
            for _ in range(_WARM_UP):
                errors[name] = difference(side.step(inputs), expected)
            sides[name] = side
        except Exception as error:
            if name in ("eager", "assembled") or "WARPLOG_STRICT" in str(error):
                raise
            left_out[name] = f"{type(error).__name__}: {error}"
    for number in range(_ROUNDS):
        for side in sides.values() if number % 2 else reversed(sides.values()):
            side.step(inputs)

    medians = {name: statistics.median(side.times[_WARM_UP:]) for name, side in sides.items()}
    replayed = (_GRAPHS, _CAPTURED)  # a replay allocates nothing
    peaks = {name: side.peak_bytes for name, side in sides.items() if side.peak_bytes and not name.endswith(replayed)}
    allowed = _EQUAL_WORK[2 if any(weight.element_size() <= 2 for weight in original.parameters()) else 4]
    unequal = [name for name in sides if not errors[name] <= allowed]
    for name, median in medians.items():
        remarks = f"  peak {peaks[name] / 2**30:.2f} GiB" if name in peaks else ""
        remarks += f"  differs by {errors[name]:.1e}" + " (less than equal work)" * (name in unequal)
        print(f"{name:44} {median:9.3f} ms  {medians['eager'] / median:5.2f}x eager{remarks}")
    for name, reason in left_out.items():
        print(f"{name} was left out: {reason[:300]}")
    mine = [name for name in medians if name.startswith("assembled")]
    ours, peer = (min(names, key=medians.__getitem__) for names in (mine, medians.keys() - mine))
    summary = {
        "device": torch.cuda.get_device_name() if device.type == "cuda" else "cpu", "shape": shape, "ms": medians,
        "peak_bytes": peaks, "speedup": medians["eager"] / medians[ours], "peer_ratio": medians[peer] / medians[ours],
        "fastest_peer": peer, "error": errors["assembled"], "less_than_equal_work": unequal, "left_out": list(left_out),
    }  # fmt: skip
    print(json.dumps(summary | {"kernel_calls": fast.CALLS}))


if __name__ == "__main__":
    main()
