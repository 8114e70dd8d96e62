"""The judge's end of one runner that holds the whole model, with or without kernels."""

import math
import time
from typing import Any

import torch

from problems.importers.bundle import BINARY
from problems.importers.judged.imported import case_name
from problems.importers.judged.program import MODULE_NAME
from sandbox.judge.failure import Failure
from sandbox.judge.machine import Machine
from sandbox.judge.runners.loaded_kernel import Sample
from sandbox.judge.runners.replies import RunnerReply
from sandbox.judge.runners.runner_client import Runner
from sandbox.judge.runners.shared_buffers import SharedBuffers
from sandbox.models.messages import RunMode
from sandbox.models.original import OriginalModel, StepCase
from sandbox.runner import tree

_KERNEL = "from runner.model_stand import custom_kernel, prepare\n"
# With no lead-in, the time to launch counts too.
_CALL: dict[str, Any] = {"gradients": {}, "constants": None, "lead_in_us": 0, "audit": False}
_STEP_SECONDS, _COMPILE_SECONDS = 600, 1800  # a first step builds kernels, and torch.compile has one thread here


class ModelRunner:
    """With neither `kernels` nor `peer`, it holds the original."""

    def __init__(
        self, runner: Runner, machine: Machine, timeout: float | None, kernels: tuple[str, ...] = (), peer: str = ""
    ) -> None:
        self.runner, self.kernels, self.peer = runner, kernels, peer
        self.title = f"The peer {peer}" if peer else f"The {'assembled' if kernels else 'original'} model"
        self.samples: dict[RunMode, list[Sample]] = {}  # has each mode that works
        self.failure: Failure | None = None
        self.notes: list[str] = []
        self.error, self.allowed_error = 0.0, math.inf  # of the output that came nearest to its limit
        self._machine, self._timeout = machine, timeout

    def load(self, original: OriginalModel, order: dict[str, Any], buffers: SharedBuffers) -> None:
        """`order` has been packed and revealed. No kernel is in the runner yet."""
        ref, folder = original.file.ref, original.file.program.entry.parent
        support = {name: (folder / name).read_text(encoding="utf-8") for name in ref.files if not name.endswith(BINARY)}
        support[f"{MODULE_NAME}.py"] = support.pop(ref.entry)
        self.ask("load", code=_KERNEL, suffix=".py", support=support, cu_entry="custom_kernel")
        self.ask("prepare", buffers, **order, constants=0)

    def ask(
        self, do: str, buffers: SharedBuffers | None = None, seconds: float = _STEP_SECONDS, **request: Any
    ) -> RunnerReply:
        arenas = buffers.arenas if buffers else None
        return self.runner.ask({"do": do, "kernel": "model_stand", **request}, self._timeout or seconds, arenas)

    def order(self, method: str, *arguments: str, compiles: bool = False) -> None:
        """Call a method of the runner's `ModelStand`."""
        encoded = tree.encode({"method": method, "arguments": arguments}, lambda _: None)
        self.ask(
            "prepare", seconds=_COMPILE_SECONDS if compiles else _STEP_SECONDS, tree=encoded, slots=[], constants=0
        )

    def rest(self) -> None:
        """Give back all GPU memory that the model itself does not take."""
        self.order("rest")
        self.ask("trim")

    def warm(self, mode: RunMode) -> None:
        self.order("warm", mode, compiles=mode == "torch.compile")
        reply = self.ask("call", tree=tree.encode((mode,), lambda _: None), slots=[], **_CALL)
        obstacle, fallback, *_ = [*(str(output.value) for output in reply.outputs), "", ""]
        if fallback and mode == "eager":
            raise Failure("unsupported", f"it does not run in the model: {fallback}")
        if obstacle or fallback:
            self.leave_out(mode, obstacle or fallback)
        else:
            self.samples[mode] = []

    def leave_out(self, mode: RunMode, reason: str) -> None:
        self.samples.pop(mode, None)
        self.notes.append(f"{self.title} was not timed under {mode}: {reason}")

    @property
    def is_interpreted(self) -> bool:
        report = None if self._machine.is_gpu else self.ask("report").report
        return report is not None and report.execution == "interpreted"

    def step(self, mode: RunMode, case: StepCase, buffers: SharedBuffers) -> tuple[Sample, list[torch.Tensor]]:
        """One step and its outputs. The judge's own clock runs from revealing the input to holding them."""
        size = sum(tree.aligned(tensor.nbytes) for tensor in case.expected.values())
        request = buffers.pack((mode, case.text, [tensor.detach() for tensor in case.tensors]), (), size, slack=True)
        self._machine.synchronize()
        started = time.perf_counter()
        buffers.reveal()
        self._machine.synchronize()
        reply = self.ask("call", buffers, **request, **_CALL)
        buffers.take()
        self._machine.synchronize()
        sample = Sample(reply.ms, (time.perf_counter() - started) * 1000, reply.peak_bytes, checked=True)

        if len(reply.outputs) == 1 and isinstance(reply.outputs[0].value, str):
            raise Failure("wrong", reply.outputs[0].value[:300])
        if len(reply.outputs) != len(case.expected):
            raise Failure(
                "wrong", f"the model gives {len(reply.outputs)} tensors, and the original {len(case.expected)}"
            )
        outputs, offset = [], 0
        for got, (name, right) in zip(reply.outputs, case.expected.items(), strict=True):
            is_alike = (got.dtype, got.shape) == (tree.dtype_name(right.dtype), list(right.shape))
            if not (is_alike and len(got.stride) == len(got.shape) and tree.is_dense(got.shape, got.stride)):
                raise Failure("wrong", f"{name} is {got.dtype}{got.shape}, unlike the original's")
            outputs.append(buffers.output(offset, right.dtype, got.shape, got.stride))
            offset += tree.aligned(right.nbytes)
        return sample, outputs

    def check(self, original: OriginalModel, mode: RunMode, case: StepCase, outputs: list[torch.Tensor]) -> None:
        """A peer that is too far off goes on, with a note, and its `error` above its `allowed_error`."""
        name, error, allowed = original.worst(case, outputs)
        fault = f"on {case_name(case.shape)}, {name} differs from the original's by {error:.2g}"
        fault += f", where {allowed:.2g} is allowed"
        if self.peer and error > allowed and self.error <= self.allowed_error:
            self.notes.append(f"{self.title} first failed the check in {mode} mode: {fault}.")
        if error / allowed >= self.error / self.allowed_error and (error <= allowed or self.peer):
            self.error, self.allowed_error = error, allowed
        if error > allowed and not self.peer:
            raise Failure("wrong", f"it is wrong in the model: with the real weights, {fault}")
