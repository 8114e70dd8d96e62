"""Choosing the parts of a model that are worth a kernel, and making a problem of each."""

import contextlib
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch

from problems.importers.judged.imported import case_name
from problems.spec import ProblemError
from sandbox.executors.base import OnPhase
from sandbox.judge.machine import Machine
from sandbox.judge.timing.case_results import roofline
from sandbox.models import settings, shares, swap
from sandbox.models.listing import CallListing, NotExtractable, outline
from sandbox.models.messages import ExtractAnswer, ExtractedProblem, Extraction, ShapeParams, SkippedPart
from sandbox.models.model_file import ModelFile
from sandbox.models.part import Part
from sandbox.models.problem_text import function_name, problem_text
from sandbox.models.recording import CallKey, ModuleCall, Recording, by_name, watching
from sandbox.models.spare_arguments import spare_arguments

_LEAST_SHARE = 0.02
_LEAST_LONE_SHARE = 0.10  # for a layer with no product, which torch.compile would fuse with its neighbours
_LEAST_LISTED = 0.001
_MOST_TORCH_CALLS, _MOST_MATRICES = 160, 16  # in a part that one reply can still rewrite
_TRAINING_PASSES = 3  # the backward pass is about twice the work of the forward one
_UNPROVEN = "at others it cannot be shown to run the same code. One cause is `len(x)`, where `x.shape[0]` would do"
_BETWEEN = "this is the work between its blocks, which are parts of their own"


def _matrices(module: torch.nn.Module) -> int:
    return sum(weight.dim() > 1 for weight in module.parameters())


def _holds_a_stack(module: torch.nn.Module) -> bool:
    """Whether it has a list of blocks of one class. One kernel then serves them all, and stays of a sane size."""
    for inner in module.modules():
        if isinstance(inner, torch.nn.ModuleList | torch.nn.Sequential):
            blocks = Counter(type(block) for block in inner.children() if _matrices(block) > 1)
            if max(blocks.values(), default=0) > 1 or (blocks and len(inner) == 1):
                return True
    return False


def _probes(file: ModelFile) -> Iterator[ShapeParams]:
    """The smallest shape with one size doubled at a time, so that sizes that are listed in step can be told apart.

    Only where that is needed: on a GPU, an index that such a shape puts out of range ends the process.
    """
    listed = [*file.full_shapes, *file.test_shapes]
    base = min(file.shapes, key=lambda shape: math.prod(value for value in shape.values() if type(value) is int))
    names = [name for name in base if all(type(shape.get(name)) is int and shape[name] for shape in listed)]
    growth = {name: [shape[name] / base[name] for shape in listed] for name in names}
    all_ran = len(file.shapes) > 2 and all(shape in file.shapes for shape in listed)
    for name in names:
        if not all_ran or list(growth.values()).count(growth[name]) > 1:
            probe = base | {name: min(2 * base[name], max(shape[name] for shape in listed))}
            if probe not in file.shapes:
                yield probe


class Extractor:
    def __init__(self, file: ModelFile, machine: Machine, on_phase: OnPhase) -> None:
        self._file, self._machine, self._on_phase = file, machine, on_phase
        self._shapes: list[ShapeParams] = []
        self._recordings: list[Recording] = []
        self._shares: dict[CallKey, float] = {}
        self._busy_ms = 0.0  # far less than the step's time, if the GPU waits for launches
        self._refused: dict[CallKey, str] = {}
        self._unlike: dict[tuple[CallKey, int], str] = {}  # by a part's first call and a shape: why it is left out
        self._skipped: dict[tuple[str, str], SkippedPart] = {}

    def run(self) -> ExtractAnswer:
        with torch.compiler.set_stance("force_eager"):  # a step may compile some modules, as generate() does
            return self._extract()

    def _extract(self) -> ExtractAnswer:
        file, machine = self._file, self._machine
        self._on_phase("profiling the step")
        file.step(file.inputs(file.shapes[0], 0))
        with machine.gpu_lock.exclusive():
            time_ms = shares.step_ms(file, machine.synchronize)
            self._shares, self._busy_ms = shares.shares(file, machine.synchronize)
            machine.measure_ceilings()
        self._on_phase("recording the step")
        for shape in file.shapes:
            self._record(shape)
        for shape in _probes(file):
            with contextlib.suppress(ProblemError):  # the model file never promised this shape
                self._record(shape)
        self._on_phase("checking the parts")
        while not self._confirm(parts := self._choose()):
            pass
        self._prove(parts)
        return self._answer(sorted(parts, key=self._share, reverse=True), time_ms)

    def _record(self, shape: ShapeParams) -> None:
        file = self._file
        if shape != file.shapes[0]:
            file.step(file.inputs(shape, 0))  # a module may build a table at its first call on a shape
        self._recordings.append(Recording(file.model, file.device, partial(file.step, file.inputs(shape, 0))))
        self._shapes.append(shape)

    def _share(self, part: Part) -> float:
        return sum(self._shares.get(row[0].call.key, 0) for row in part.calls)

    def _listing(self, shape: int, key: CallKey) -> CallListing:
        recording = self._recordings[shape]
        if key not in recording.calls:
            raise NotExtractable("it is not called at this shape")
        reserved = [*self._shapes[0], *(f"size{number}" for number in range(1, 10))]
        return CallListing(recording, recording.calls[key], self._file.device.type, reserved)

    def _skip(self, call: ModuleCall, reason: str, *, whole: bool) -> None:
        inside = [] if whole else [child.key for child in call.children]
        kind = type(call.module).__name__
        alike = kind, re.sub(r"\[\d+\]", "", reason)  # each layer names its own place in a cache
        entry = self._skipped.setdefault(alike, SkippedPart(kind=kind, modules=[], share=0, reason=reason))
        entry.share += max(0, self._shares.get(call.key, 0) - sum(self._shares.get(key, 0) for key in inside))
        entry.modules += [] if call.key[0] in entry.modules else [call.key[0]]

    def _candidates(self, calls: list[ModuleCall]) -> Iterator[CallListing]:
        """The outermost calls that can be problems."""
        for call in calls:
            try:
                if call.children and _holds_a_stack(call.module):
                    raise NotExtractable(_BETWEEN)
                if call.key in self._refused:
                    raise NotExtractable(self._refused[call.key])
                if any(m._forward_hooks or m._forward_pre_hooks for m in call.module.modules() if m is not call.module):
                    raise NotExtractable("a module inside it has hooks, which a kernel would not call")
                listing = self._listing(0, call.key)
                is_large = len(listing.torch_calls) > _MOST_TORCH_CALLS or _matrices(call.module) > _MOST_MATRICES
                if is_large and call.children:
                    raise NotExtractable("it is too large for one kernel file")
                swap.conditions(listing)
            except NotExtractable as error:
                self._skip(call, str(error), whole=False)
                yield from self._candidates(call.children)
            else:
                yield listing

    def _choose(self) -> list[Part]:
        while True:
            self._skipped, refused, parts = {}, len(self._refused), []
            equal: dict[str, list[CallListing]] = {}
            for listing in self._candidates(self._recordings[0].outermost):
                equal.setdefault(type(listing.call.module).__name__ + listing.text, []).append(listing)
            for listings in equal.values():
                share, module = sum(self._shares.get(each.call.key, 0) for each in listings), listings[0].call.module
                is_lone = not listings[0].call.children and not _matrices(module)
                if share >= (_LEAST_LONE_SHARE if is_lone else _LEAST_SHARE):
                    try:
                        parts.append(self._part(listings))
                    except NotExtractable as error:
                        self._refused |= {each.call.key: str(error) for each in listings}
                else:
                    for each in listings:
                        self._skip(each.call, "it takes too little time to pay for a kernel of its own", whole=True)
            if len(self._refused) == refused:
                return parts

    def _part(self, listings: list[CallListing]) -> Part:
        """A shape at which the modules run other code is left out. There they will keep their own `forward`."""
        part = Part([[listing] for listing in listings], self._shapes[:1])
        for shape in range(1, len(self._shapes)):
            try:
                others = [self._listing(shape, listing.call.key) for listing in listings]
                if len({other.text for other in others}) > 1 or any(
                    outline(a.text + swap.conditions(a)) != outline(b.text + swap.conditions(b))
                    for a, b in zip(listings, others, strict=True)
                ):
                    raise NotExtractable("it runs other code there")
                rows = [[*row, other] for row, other in zip(part.calls, others, strict=True)]
                part = Part(rows, [*part.shapes, self._shapes[shape]])
            except NotExtractable as error:
                self._unlike[listings[0].call.key, shape] = str(error)
        return part

    def _confirm(self, parts: list[Part]) -> bool:
        """Run each part's text beside its module in a real step. Returns whether they all agree."""
        refused = len(self._refused)
        for shape in self._shapes:
            if wanted := {part.listing.call.key: part for part in parts if shape in part.shapes}:
                self._replay(shape, wanted)
        return len(self._refused) == refused

    def _replay(self, shape: ShapeParams, parts: dict[CallKey, Part]) -> None:
        checks: list[Any] = []

        @contextlib.contextmanager
        def refusing(part: Part) -> Iterator[None]:
            try:
                yield
            except NotExtractable as error:
                self._refused |= {row[0].call.key: str(error)[:300] for row in part.calls}

        def enter(key: CallKey, module: torch.nn.Module, arguments: Any, named: Any) -> None:
            checks.append(None)
            if part := parts.get(key):
                with refusing(part):
                    given = by_name(module, arguments, named)
                    checks[-1] = part, part.replay(part.shapes.index(shape), given), given

        def leave(result: Any) -> None:
            if check := checks.pop():
                with refusing(check[0]):
                    check[0].confirm(*check[1:], result)

        inputs = self._file.inputs(shape, 0)
        with watching(self._file.model, enter, leave):
            self._file.step(inputs)

    def _prove(self, parts: list[Part]) -> None:
        rows = {row[0].call.key: (part, row) for part in parts for row in part.calls}

        def enter(key: CallKey, module: torch.nn.Module, arguments: Any, named: Any) -> None:
            if key in rows:
                calls.append((*rows[key], by_name(module, arguments, named)))

        calls: list[tuple[Part, Any, dict[str, Any]]] = []
        inputs = self._file.inputs(self._shapes[0], 0)
        with watching(self._file.model, enter, lambda _: None):
            self._file.step(inputs)
        for part, row, given in calls:
            part.prove(row, given)

    def _headroom(self, part: Part) -> float | None:
        ceilings, call_ms = self._machine.environment.ceilings, self._share(part) * self._busy_ms / len(part.calls)
        if ceilings is None:
            return None
        passes = _TRAINING_PASSES if part.listing.trains else 1
        return max(0.0, 1 - passes * roofline(part.cost, ceilings, call_ms).share)

    def _answer(self, parts: list[Part], time_ms: float) -> ExtractAnswer:
        file, problems, files, swaps, notes = self._file, [], {}, {}, []
        spare = spare_arguments(file, self._recordings[0])
        reads: dict[tuple[CallKey, ...], settings.Reads] = {}
        for shape in file.shapes:
            for keys, read in settings.reads_in(file.model, partial(file.step, file.inputs(shape, 0))).items():
                reads.setdefault(keys, set()).update(read)
        for part in parts:
            stem, share = function_name(part.kind), self._share(part)
            name = next(n for at in itertools.count(1) if (n := stem if at == 1 else f"{stem}_{at}") not in files)
            full, small = (_distinct(map(part.sizes_at, listed)) for listed in (file.full_shapes, file.test_shapes))
            small = [sizes for sizes in small if sizes in map(part.sizes_at, part.shapes)]
            if part.sizes_at(file.full_shapes[0]) is None:
                full = _distinct([part.sizes_at(part.shapes[0])])
                notes.append(f"{name} has only the small shapes. For the full ones, extract it with --size full.")
            unlike: dict[str, list[str]] = {}
            for at, shape in enumerate(file.shapes):
                if shape not in part.shapes:
                    unlike.setdefault(self._unlike[part.calls[0][0].call.key, at], []).append(f"({case_name(shape)})")
            notes += [f"{name} gets no kernel at {' and '.join(at)}: {reason}." for reason, at in unlike.items()]
            if not part.is_proven():
                notes.append(f"{name} may get its kernel only at the listed shapes: {_UNPROVEN}.")
            files[name], calls = problem_text(part, full, small), part.swaps(spare, reads, full)
            swaps[name] = {"arguments": [each.name for each in part.listing.inputs], "calls": calls}
            problems.append(
                ExtractedProblem(
                    name=name, kind=part.kind, modules=part.modules, share=share, time_ms=share * time_ms,
                    headroom=self._headroom(part), gradients=part.listing.trains,
                )
            )  # fmt: skip
        outside = 1 - sum(self._shares.get(call.key, 0) for call in self._recordings[0].outermost)
        rest = SkippedPart(
            kind="the step", modules=[], share=outside, reason="this work is outside the model's modules"
        )
        skipped = [each for each in (*self._skipped.values(), rest) if each.share >= _LEAST_LISTED]
        if not file.test_shapes:
            notes.append("The model file has no TEST_SHAPES, so its kernels will run only at the sizes in SHAPES.")
        if not self._machine.is_gpu:
            notes.append("The shares and times are a CPU's. On a GPU they will differ.")
        extraction = Extraction(
            device=self._machine.environment.device, size=file.size, shape=file.shown_shape, notes=notes,
            time_ms=time_ms, training=file.training, covered=min(1.0, sum(each.share for each in problems)),
            problems=problems, skipped=sorted(skipped, key=lambda each: -each.share),
        )  # fmt: skip
        return ExtractAnswer(extraction=extraction, files=files, swaps=swaps)


def _distinct(shapes: Iterable[dict[str, int] | None]) -> list[ShapeParams]:
    return list({str(shape): shape for shape in shapes if shape is not None}.values())
