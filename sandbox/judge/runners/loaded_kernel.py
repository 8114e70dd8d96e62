"""One kernel in its runner, and the protocol of one call."""

import contextlib
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from problems.base import Case, Data
from problems.spec import Source
from sandbox.job import Options
from sandbox.judge.cases.oracle import Expected, Oracle, secret_seed, shape_key
from sandbox.judge.checks import comparison
from sandbox.judge.checks.call_log import CallLog
from sandbox.judge.checks.comparison import Comparison
from sandbox.judge.failure import Failure
from sandbox.judge.machine import LEAD_IN_US
from sandbox.judge.runners.pool import share_compiled
from sandbox.judge.runners.replies import RunnerReply, RunnerReport
from sandbox.judge.runners.runner_client import Runner
from sandbox.judge.runners.shared_buffers import SharedBuffers
from sandbox.runner import tree

CALL_SECONDS, COMPILE_SECONDS = 60, 300
_BACKWARD_LEAD_IN_US = 4000  # a runner that has just woken needs about 2 ms to queue a compiled function's two passes
_OTHER_VALUES = 0.05  # how far a rival's values are from the candidate's, where they share their sizes
_ENOUGH_ROOM = 0.6  # of the GPU's memory; with less free, nothing is kept from one case to the next
_REUSED = "the output lies in the same memory as an earlier call's, which the caller still holds. Return a new tensor"


@dataclass(frozen=True)
class Sample:
    claimed_ms: float  # by the runner
    wall_ms: float  # by the judge, from revealing the input to holding the output
    peak_bytes: int | None
    checked: bool
    disturbed: bool = False  # other work was on the GPU just before it
    by_runner_ms: tuple[float, ...] = ()  # the claims that were averaged, where a kernel runs in several runners


@dataclass(frozen=True)
class Turn:
    """A call's place in a round of timing. Where sizes vary by draw, all of a round's calls have the same ones."""

    seed: int
    is_rival: bool  # then its values are others, so that no kernel sees the candidate's input ahead of time


class Wrong(Failure):
    """A wrong output, and the part of `Checks` that it fails if that is not a matter of its values."""

    def __init__(self, message: str, *, check: str | None = None, found: Comparison | None = None) -> None:
        super().__init__("wrong", message)
        self.check, self.comparison = check, found


class LoadedKernel:
    def __init__(
        self, source: Source, runner: Runner, oracle: Oracle, options: Options, name: str = "submission"
    ) -> None:
        self.source, self.runner, self.name = source, runner, name
        self.comparison = Comparison()  # of the last checked call
        self.seeds: list[int] = []  # of all the checked calls
        self.checked = CallLog(oracle)
        self.compile_seconds = 0.0
        self.overwrites_upstream = False
        self.replicas: list[LoadedKernel] = []  # the same file in other runners: see replicas.py
        self.machine = oracle.machine
        self._oracle, self._options = oracle, options
        self.lead_in_us = _BACKWARD_LEAD_IN_US if oracle.problem.gradients else LEAD_IN_US
        self._shapes_met: set[str] = set()
        self._structure: Data = None  # of the output that the latest call should give
        self._prepared: dict[int, str] | None = None  # the constants that it has prepared, if it prepares any

    def copy_in(self, runner: Runner, timeout: float | None = None) -> "LoadedKernel":
        """The same file for another runner, which is given the code that this one has compiled. It is not loaded."""
        share_compiled(self.runner.confined.cache, runner.confined.cache)
        options = self._options.model_copy(update={"timeout": timeout or self._options.timeout})
        return LoadedKernel(self.source, runner, self._oracle, options)

    def load(self) -> None:
        """Import the file in the runner. See also `load_together`."""
        problem = self._oracle.problem
        self.runner.wait_until_ready()
        started = time.monotonic()
        try:
            reply = self.ask(
                "load", **self.source.model_dump(), support=dict(problem.support_files()), cu_entry=problem.cu_entry
            )
        except Failure as failure:
            raise failure.during("while importing the file") from None
        self.compile_seconds = time.monotonic() - started
        self._prepared = {} if reply.prepares and problem.constants else None

    def ask(
        self, do: str, buffers: SharedBuffers | None = None, *, compiles: bool = True, **request: Any
    ) -> RunnerReply:
        seconds = self._options.timeout or (COMPILE_SECONDS if compiles else CALL_SECONDS)
        return self.runner.ask({"do": do, "kernel": self.name, **request}, seconds, buffers.arenas if buffers else None)

    def report(self) -> RunnerReport:
        return self.ask("report").report or RunnerReport()

    def make_room(self) -> None:
        """After a case: if memory is getting short, this runner and the judge give back what they hold for it."""
        if self.machine.free_share() < _ENOUGH_ROOM:
            for kernel in (self, *self.replicas):
                with contextlib.suppress(Failure):  # a runner that has ended fails its next call
                    kernel.ask("trim")
            self.machine.trim()
            if self.machine.free_share() < _ENOUGH_ROOM:
                self._oracle.keep_latest_shape()
                self.machine.trim()

    def forget_constants(self) -> None:
        """Free what `prepare` returned. It is called again if needed."""
        if self._prepared:
            self._prepared = {}
            with contextlib.suppress(Failure):  # a runner that has ended fails its next call
                self.ask("forget")

    def peak_bytes(self, buffers: SharedBuffers, case: Case) -> int | None:
        """Of one call, with one set of constants prepared: the others are held only for the judge's sake."""
        self.forget_constants()
        return self.call(buffers, case, lead_in=False).peak_bytes

    def _prepare(self, buffers: SharedBuffers, case: Case, seed: int, data: Data) -> int | None:
        """Have the constants of `data` prepared, off the clock and with the rest of it unseen. Gives their number."""
        if self._prepared is None:
            return None
        problem = self._oracle.problem
        number, identity = problem.constant_set(case, seed)
        if self._prepared.get(number) != identity:
            request = buffers.pack({name: data[at] for name, at in problem.constants.items()}, (), 0, slack=False)
            buffers.reveal()
            self.machine.synchronize()
            try:
                self.ask("prepare", buffers, **request, constants=number)
            except Failure as failure:
                raise failure.during(f"in prepare, on {describe(case)}") from None
            self._prepared[number] = identity
        return number

    def _pack(
        self,
        buffers: SharedBuffers,
        case: Case,
        expected: Expected | None,
        *,
        slack: bool,
        is_tight: bool,
        turn: Turn | None = None,
    ) -> dict[str, Any]:
        oracle = self._oracle
        oracle.structure(case)  # now, so that the reference does not run while an input is held
        turn = turn if oracle.sizes_vary(case) else None
        seed = expected.seed if expected else turn.seed if turn else secret_seed()
        data = oracle.generate(case, seed, expected.fingerprint if expected else None)
        self._structure = oracle.structure(case, seed)
        output_bytes = comparison.bytes_of(self._structure)
        constants = self._prepare(buffers, case, seed, data)
        if turn and turn.is_rival:
            with oracle.lock:
                data = oracle.problem.nudged(case, data, _OTHER_VALUES, secret_seed())
        slack = slack or self._options.check == "published"  # the course's checker forgives a small over-read
        request = buffers.pack(data, oracle.problem.output_arguments(data), output_bytes, slack=slack)
        del data
        if is_tight:
            self.machine.trim()
        problem = oracle.problem
        return request | {"parts": dict(problem.output_parts()), "gradients": problem.gradients, "constants": constants}

    def observe(
        self, do: str, buffers: SharedBuffers, case: Case, *, private: bool = False, **more: Any
    ) -> RunnerReply:
        """A call on a fresh input for a profiler's sake: neither timed nor checked."""
        machine, is_tight = self.machine, self._oracle.problem.fills_device
        if is_tight and do == "trace":
            self._rehearse(buffers, case)
        request = self._pack(buffers, case, None, slack=False, is_tight=is_tight)
        buffers.reveal()
        machine.flush()
        reply = self.ask(
            do, buffers, **request, **more, private=private, lead_in_us=self.lead_in_us * (do == "trace"), audit=False
        )
        if is_tight:
            self.ask("trim")
        return reply

    def call(
        self,
        buffers: SharedBuffers,
        case: Case,
        expected: Expected | None = None,
        *,
        lead_in: bool = True,
        audit: bool = False,
        slack: bool = False,
        turn: Turn | None = None,
        one_by_one: bool = False,
    ) -> Sample:
        """One call, on `expected`'s input if that is given and else on a fresh one. The runner cannot tell which.

        Where memory is tight, the judge and each runner take turns with it, and give it back afterwards.
        With `one_by_one`, the result and each gradient come from calls of their own.
        """
        machine = self.machine
        is_tight = self._oracle.problem.fills_device or (audit and machine.is_nearly_full())
        if is_tight and not audit:
            self._rehearse(buffers, case)
        request = self._pack(buffers, case, expected, slack=slack, is_tight=is_tight, turn=turn)
        request["one_by_one"] = one_by_one
        is_disturbed = not audit and machine.is_busy()
        reply, wall_ms = self._exchange(buffers, case, request, lead_in=lead_in, audit=audit)
        # Before the runner is woken again, or it could mend what it changed.
        if audit and self._oracle.problem.gradients:
            self.overwrites_upstream |= buffers.wrote_to_writable()
        damage = buffers.damage() if expected and self._options.check == "equal-work" else None
        if is_tight:
            self.ask("trim")
        if complaint := comparison.structure_complaint(self._structure, reply.outputs, machine.device.type):
            raise Wrong(f"on {describe(case)}: {complaint}", check="structure")
        if expected:
            self._check(buffers, case, expected, reply, damage)
        if reply.reused_output and self._oracle.problem.needs_new_outputs:
            raise Wrong(f"on {describe(case)}: {_REUSED}.", check="new_outputs", found=self.comparison)
        return Sample(reply.ms, wall_ms, reply.peak_bytes, checked=expected is not None, disturbed=is_disturbed)

    def _rehearse(self, buffers: SharedBuffers, case: Case) -> None:
        """A call on another input, so that the runner takes its memory again before the call that is timed."""
        request = self._pack(buffers, case, None, slack=False, is_tight=True)
        self._exchange(buffers, case, request, lead_in=True, audit=False)

    def _exchange(
        self, buffers: SharedBuffers, case: Case, request: dict[str, Any], *, lead_in: bool, audit: bool
    ) -> tuple[RunnerReply, float]:
        """The runner's reply, and the milliseconds from revealing the input to holding the output."""
        machine = self.machine
        is_first = shape_key(case) not in self._shapes_met
        machine.synchronize()

        started = time.perf_counter()
        buffers.reveal()
        machine.flush()
        try:
            request |= {"lead_in_us": self.lead_in_us * lead_in, "audit": audit}
            reply = self.ask("call", buffers, compiles=is_first or audit, **request)
        except Failure as failure:
            raise failure.during(f"on {describe(case)}") from None
        buffers.take()
        machine.synchronize()
        wall = time.perf_counter() - started

        if not self._shapes_met:
            self.compile_seconds += wall
        self._shapes_met.add(shape_key(case))
        return reply, wall * 1000

    def _check(
        self, buffers: SharedBuffers, case: Case, expected: Expected, reply: RunnerReply, damage: str | None
    ) -> None:
        self.seeds.append(expected.seed)
        got = comparison.read_output(self._structure, reply.outputs, buffers)
        self.comparison = comparison.compare(self._oracle, expected, got, buffers.data)
        complaint = self.comparison.complaint
        if damage:
            raise Wrong(f"on {describe(case)}: {damage}.", check="inputs_unchanged", found=self.comparison)
        if complaint:
            raise Wrong(f"on {describe(case)}: {complaint}", found=self.comparison)
        result = tree.mapped(self._structure, lambda path, leaf: got[path] if type(leaf) in tree.PLAIN else leaf)
        self.checked.add(case, buffers.data(), result)


def load_together(kernels: Sequence[LoadedKernel], *, releases_gpu: bool = True) -> list[Failure | None]:
    """Load each in its own runner, side by side. A build can take a minute, so other judges may time meanwhile."""

    def attempt(kernel: LoadedKernel) -> Failure | None:
        try:
            kernel.load()
        except Failure as failure:
            return failure
        return None

    lock = kernels[0].machine.gpu_lock.released() if releases_gpu else contextlib.nullcontext()
    with lock, ThreadPoolExecutor(len(kernels)) as threads:
        return list(threads.map(attempt, kernels))


def describe(case: Case) -> str:
    """A case for a message: its family, if it has one, and its sizes."""
    sizes = ", ".join(f"{name}={value}" for name, value in case.params.items())
    name = "the published case" if case.seed is not None else f'the case "{case.name}"'
    family = "" if case.family == "plain" else f' with inputs of the family "{case.family}"'
    return f"{name}{family}" + (f" ({sizes[:200]})" if sizes and case.name != sizes[:120] else "")
