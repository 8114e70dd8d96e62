"""Trying kernels in their model: each alone, and then together those that are right and make it faster."""

import contextlib
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from problems.base import Cost
from problems.spec import ProblemError
from sandbox.executors.base import OnPhase
from sandbox.judge.failure import Failure
from sandbox.judge.machine import Machine
from sandbox.judge.runners.loaded_kernel import Sample
from sandbox.judge.runners.pool import RunnerPool
from sandbox.judge.runners.shared_buffers import SharedBuffers
from sandbox.judge.timing.audit import audit
from sandbox.judge.timing.statistics import is_win, ratio
from sandbox.models.messages import AppliedKernel, Assembly, DroppedKernel, ModelPeer, ModelTask, RunMode, ShapeParams
from sandbox.models.model_runner import ModelRunner
from sandbox.models.original import OriginalModel, StepCase

_GRAPHS: RunMode = "torch.compile with CUDA graphs"
_GPU_ROUNDS, _FEW_ROUNDS = 17, 7  # the latter on a CPU, and for a heavy step
_AT_ONCE = 6  # sets of kernels on trial
_RUNNER_BYTES = 1 << 30  # for its CUDA context and libraries
_HEAVY = 0.1  # of the GPU's memory; runners with a larger step take turns at it
_SLOWER_ON_A_CPU = 1.5  # a CPU's time at a small size says little, so only a clear loss counts there
_UNKNOWN_COST = Cost(0, 0, 0, estimated=True)
_DECIMAL = re.compile(r"-?\d+\.\d+(e[-+]?\d+)?")
Times = dict[RunMode, list[float]]
Peaks = dict[RunMode, int]


@dataclass(frozen=True)
class ModelTrial:
    """What became of one set of kernels."""

    kernels: tuple[str, ...]
    refusal: str
    error: float | None
    allowed_error: float | None
    original: Times
    assembled: Times
    notes: list[str]
    peers: list[ModelPeer] = field(default_factory=list)
    original_peaks: Peaks = field(default_factory=dict)
    assembled_peaks: Peaks = field(default_factory=dict)


def _medians(times: Times) -> dict[RunMode, float]:
    return {mode: statistics.median(values) for mode, values in times.items()}


def _fastest(times: Times) -> RunMode:
    return min(times, key=_medians(times).__getitem__)


def _samples(runners: Sequence[ModelRunner]) -> dict[RunMode, list[Sample]]:
    return {mode: each for runner in runners if not runner.failure for mode, each in runner.samples.items() if each}


def _times(runners: Sequence[ModelRunner]) -> Times:
    return {mode: [sample.claimed_ms for sample in samples] for mode, samples in _samples(runners).items()}


def _peaks(runners: Sequence[ModelRunner]) -> Peaks:
    """A replay allocates nothing, so a CUDA graph has no figure."""
    most = {mode: max(each.peak_bytes or 0 for each in samples) for mode, samples in _samples(runners).items()}
    return {mode: peak for mode, peak in most.items() if peak and mode != _GRAPHS}


def _as_peer(runner: ModelRunner) -> ModelPeer:
    return ModelPeer(
        name=runner.peer, ms=_medians(_times([runner])), peak_bytes=_peaks([runner]), error=runner.error,
        equal_work=runner.error <= runner.allowed_error,
    )  # fmt: skip


class Assembler:
    """It starts its runners at once, so that they import torch while the judge loads the model."""

    def __init__(
        self, task: ModelTask, machine: Machine, pool: RunnerPool, timeout: float | None, on_phase: OnPhase
    ) -> None:
        self._task, self._machine, self._pool, self._timeout, self._on_phase = task, machine, pool, timeout, on_phase
        self._compiles = machine.is_gpu
        self._eager = ModelRunner(pool.trusted(), machine, timeout)
        self._compiled = [ModelRunner(pool.trusted(), machine, timeout)] if self._compiles else []
        self._buffers = SharedBuffers(machine.device)
        self._is_pickled = True
        pool.stock(min(len(task.blocks), 1))

    def run(self, original: OriginalModel) -> Assembly:
        self._original, machine, names = original, self._machine, tuple(self._task.blocks)
        self._peers = [ModelRunner(self._pool.trusted(), machine, self._timeout, peer=n) for n in original.file.peers]
        self._rivals = [*self._compiled, *self._peers]
        self._is_heavy = original.peak_bytes > _HEAVY * (machine.environment.memory_bytes or 1)
        machine.trim()
        width, sets = self._width(), list[tuple[str, ...]]((name,) for name in names)
        if len(names) > 1 and len(names) % width:  # there is room to try them all together, in case all are kept
            sets.append(names)
        with contextlib.closing(self._buffers):
            groups = [sets[at : at + width] for at in range(0, len(sets), width)] or [[]]
            trials = {trial.kernels: trial for group in groups for trial in self._try(group)}
            alone = {name: trials[name,] for name in names}
            refusals = {name: trial.refusal for name, trial in alone.items() if trial.refusal}
            while len(kept := tuple(name for name in names if name not in refusals)) > 1:
                if not (together := trials.get(kept) or self._try([kept])[0]).refusal:
                    return self._result(together, alone, refusals)
                worst = max(kept, key=lambda name: alone[name].error or 0)
                refusals[worst] = f"together with the other kernels, {together.refusal}"
        return self._result(alone[kept[0]] if kept else self._trial(self._eager), alone, refusals)

    def _width(self) -> int:
        """How many sets of kernels may be on trial at once."""
        if not self._pool.has_capacity:
            return 1
        peak, weights = self._original.peak_bytes, self._original.weight_bytes
        prepared = 0 if self._original.file.training else weights
        each = _RUNNER_BYTES + prepared + (weights if self._is_heavy else 2 * peak)
        room = self._machine.free_share() * (self._machine.environment.memory_bytes or 0) - 1.5 * peak
        return max(1, min(_AT_ONCE, int(room // each) - 1 - len(self._rivals)))

    def _try(self, sets: Sequence[tuple[str, ...]]) -> list[ModelTrial]:
        machine, file = self._machine, self._original.file
        candidates = [ModelRunner(self._pool.fresh(), machine, self._timeout, kernels) for kernels in sets]
        subject = ", ".join(dict.fromkeys(name for kernels in sets for name in kernels)) or "no kernel"
        self._on_phase(f"setting up the model with {subject}")
        rivals = [] if self._eager.samples else self._rivals  # they are set up once
        self._load(candidates)
        checked = [*(each for each in rivals if each.peer), *candidates]
        self._each(checked, self._start, at_once=not self._is_heavy)
        self._on_phase(f"checking the model with {subject}")
        for shape in file.shapes:
            case = self._case(shape)
            for runner in checked:
                self._step(runner, "eager", case)
        timed = [each for each in candidates if not each.failure and not each.is_interpreted]
        if self._compiles:
            self._on_phase(f"compiling the model with {subject}")
            at_once = self._pool.has_capacity
            with machine.gpu_lock.released():  # other judges may time meanwhile
                self._each([*rivals, *timed], lambda runner: runner.order("compile", compiles=True), at_once=at_once)
            self._each([*rivals, *timed], lambda runner: runner.warm("torch.compile"))  # in turns, as this autotunes
        if machine.is_gpu and not file.training and not self._is_heavy:
            self._each([*rivals, *timed], lambda runner: runner.warm(_GRAPHS))
        if timed or not self._eager.samples["eager"]:
            self._on_phase(f"timing the model with {subject}")
            self._time([self._eager, *self._rivals, *timed])
        trials = list(map(self._trial, candidates))
        for candidate in candidates:
            self._pool.dismiss(candidate.runner)
        return trials

    def _case(self, shape: ShapeParams) -> StepCase:
        case = self._original.case(shape)
        if self._is_heavy:  # the judge's own step took as much memory as a runner's will
            self._machine.trim()
        return case

    def _load(self, candidates: list[ModelRunner]) -> None:
        """Give each runner the model. A model that does not survive pickling is built there by `load_model`."""
        if self._eager.samples:
            self._send_model(candidates)
            return
        causes = []
        for self._is_pickled in (True, False):
            try:
                self._send_model([self._eager, *self._rivals, *candidates])
            except ProblemError as error:
                causes.append(str(error))
                continue
            self._each([self._eager], lambda runner: runner.warm("eager"))
            self._step(self._eager, "eager", self._case(self._original.file.shapes[0]))
            if not self._eager.failure:
                return
            causes.append(self._eager.failure.message.removeprefix("it is wrong in the model: "))
            for each in (self._eager, *self._rivals, *candidates):
                self._pool.dismiss(each.runner)
                each.runner, each.failure = self._pool.fresh() if each.kernels else self._pool.trusted(), None
        raise ProblemError(
            "the original model cannot be run again in the sandbox, which has neither your files nor a network. It "
            "must give the same result for the same input, and its file may read other files only in load_model. "
            f"From a pickle: {causes[0]}. From load_model: {causes[1]}"
        )

    def _send_model(self, runners: list[ModelRunner]) -> None:
        with contextlib.closing(SharedBuffers(self._machine.device)) as buffers:
            order = buffers.pack(self._original.order(pickled=self._is_pickled), (), 0, slack=False)
            buffers.reveal()
            self._machine.synchronize()
            self._each(runners, lambda runner: runner.load(self._original, order, buffers), at_once=True)
        self._machine.trim()

    def _start(self, runner: ModelRunner) -> None:
        if runner.peer:
            runner.order("become_peer", runner.peer)
        else:
            runner.order("apply", self._task.frame + "".join(self._task.blocks[name] for name in runner.kernels))
        runner.warm("eager")

    def _each(self, runners: list[ModelRunner], work: Callable[[ModelRunner], None], *, at_once: bool = False) -> None:
        def attempt(runner: ModelRunner) -> None:
            with self._noting(runner):
                if not runner.failure:
                    work(runner)
                    runner.rest()

        with ThreadPoolExecutor(max(1, len(runners)) if at_once else 1) as threads:
            list(threads.map(attempt, runners))

    @contextlib.contextmanager
    def _noting(self, runner: ModelRunner, mode: RunMode = "eager") -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            if failure.status == "harness_error":
                raise
            if mode != "eager" and runner.runner.alive:
                runner.leave_out(mode, failure.message)
            else:
                runner.failure = failure
                runner.runner.stop()  # or it would keep its step's memory

    def _step(self, runner: ModelRunner, mode: RunMode, case: StepCase, *, is_timed: bool = False) -> None:
        """Every step is checked, but for the original's under torch.compile, which may round otherwise."""
        if runner.failure:
            return
        with self._noting(runner, mode):
            if is_timed and self._is_heavy:  # so that it takes its memory again off the clock
                runner.step(mode, self._rehearsal, self._buffers)
            sample, outputs = runner.step(mode, case, self._buffers)
            if runner not in self._compiled:
                runner.check(self._original, mode, case, outputs)
            runner.samples[mode] += [sample] * is_timed
        if self._is_heavy and not runner.failure:
            with self._noting(runner):
                runner.rest()
            self._machine.trim()

    def _time(self, runners: list[ModelRunner]) -> None:
        """In turns, on a new input in each round. The first round only warms up."""
        for runner in runners:
            runner.samples = {mode: [] for mode in runner.samples}
        rounds = _GPU_ROUNDS if self._machine.is_gpu and not self._is_heavy else _FEW_ROUNDS
        with self._machine.gpu_lock.exclusive(), self._pool.paused():
            for number in range(1 + rounds):
                case = self._case(self._original.file.shapes[0])
                if number == 0 and self._is_heavy:
                    self._rehearsal = case
                    continue
                turns = [(runner, mode) for runner in runners for mode in runner.samples]
                for runner, mode in turns if number % 2 else reversed(turns):
                    self._step(runner, mode, case, is_timed=number > 0)
        for runner in runners:  # the original might gain as much from torch.compile's own, partial graphs
            if runner.kernels and _GRAPHS in runner.samples and _GRAPHS not in _samples(self._compiled):
                runner.leave_out(_GRAPHS, "the original could not be")
        if self._eager.failure:
            raise ProblemError(f"the original model failed in the sandbox: {self._eager.failure.message}")

    def _trial(self, runner: ModelRunner) -> ModelTrial:
        """With no kernels, the runner is the original's."""
        if failure := runner.failure:
            refusal = failure.message
            if not refusal.startswith("it is wrong in the model"):  # a kernel's own words may quote the real weights
                refusal = _DECIMAL.sub("…", refusal)
            if not refusal.startswith("it "):
                refusal = f"it fails in the model ({failure.status}): {refusal}"
            return ModelTrial(runner.kernels, refusal[:1500], None, None, {}, {}, [])
        assembled = _times([runner])
        originals, peers = ([self._eager, *self._compiled], self._peers) if assembled else ([], [])
        refusal = self._loss(runner, _times(originals), assembled) if assembled and runner.kernels else ""
        error, allowed = (runner.error, runner.allowed_error) if runner.kernels else (0.0, None)
        return ModelTrial(
            runner.kernels, refusal, error, allowed, _times(originals), assembled, runner.notes,
            [_as_peer(peer) for peer in peers if _samples([peer])], _peaks(originals), _peaks([runner]),
        )  # fmt: skip

    def _loss(self, runner: ModelRunner, original: Times, assembled: Times) -> str:
        """Why a runner's times are no gain, if they are not."""
        ours, theirs = _fastest(assembled), _fastest(original)
        trusted, environment = self._eager.samples["eager"], self._machine.environment
        for mode in dict.fromkeys(("eager", ours)):
            if complaint := audit(runner.samples[mode], trusted, _UNKNOWN_COST, environment).complaint:
                return f"its time cannot be believed: {complaint}"
        gain, time_ms = ratio(original[theirs], assembled[ours], paired=True), statistics.median(assembled[ours])
        if is_win(gain, time_ms, on_gpu=True) if self._machine.is_gpu else gain.high * _SLOWER_ON_A_CPU > 1:
            return ""
        doubt = ", a difference that is within the noise" if gain.value > 1 else ""
        return (
            f"it is no gain in the model: on {environment.device}, a step takes {time_ms:.4g} ms with it ({ours}), "
            f"and {statistics.median(original[theirs]):.4g} ms without it ({theirs}){doubt}"
        )

    def _result(self, final: ModelTrial, alone: dict[str, ModelTrial], refusals: dict[str, str]) -> Assembly:
        def described(name: str) -> AppliedKernel:
            before, after = (_medians(times).get("eager") for times in (alone[name].original, alone[name].assembled))
            return AppliedKernel(problem=name, before_ms=before, after_ms=after, error=alone[name].error)

        file, notes = self._original.file, list(self._original.notes)
        for rival in self._rivals:
            subject = f"{rival.title} was left out" if rival.peer else "torch.compile could not run the original model"
            notes += (
                [f"{subject}: {rival.failure.message.partition(chr(10))[0][:300]}"] if rival.failure else rival.notes
            )
        result = Assembly(
            device=self._machine.environment.device, size=file.size, shape=file.shown_shape,
            notes=[*notes, *final.notes], peers=final.peers,
            applied=list(map(described, final.kernels)), error=final.error or 0, allowed_error=final.allowed_error,
            dropped=[DroppedKernel(**described(name).model_dump(), reason=reason) for name, reason in refusals.items()],
            original_ms=_medians(final.original), assembled_ms=_medians(final.assembled),
            original_peak_bytes=final.original_peaks, assembled_peak_bytes=final.assembled_peaks,
        )  # fmt: skip
        if final.assembled:
            result.mode = _fastest(final.assembled)
            result.time_ms = result.assembled_ms[result.mode]
            result.speedup = result.original_ms["eager"] / result.time_ms
        if result.time_ms and self._machine.is_gpu:
            result.fastest_peer, fastest_ms = min(result.rival_ms().items(), key=lambda each: each[1])
            result.peer_ratio = fastest_ms / result.time_ms
        if final.kernels and not final.assembled:
            result.notes.append(
                "Kernels ran in Triton's interpreter, and were not timed. They need TRITON_INTERPRET=1."
            )
        return result
