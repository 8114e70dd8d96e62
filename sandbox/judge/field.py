"""The trusted kernels that a candidate is timed against: the baseline and the library peers."""

import contextlib
import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from problems.base import Case
from sandbox.job import Options
from sandbox.judge import launches
from sandbox.judge.contestant import Contestant, Wrong, describe, load_together
from sandbox.judge.failure import Failure
from sandbox.judge.fleet import Fleet
from sandbox.judge.oracle import Oracle
from sandbox.judge.series import Series, called_as, claims
from sandbox.judge.stage import Stage

BASELINE, STARTER = "baseline", "starter"
_INTERLEAVED_MS = 15  # a baseline slower than this is timed once, and not again beside each candidate
_SURVEY_SECONDS = 0.3


@dataclass
class Standing:
    """What one survey of the field found on one case."""

    times: dict[str, list[float]]
    peak_bytes: dict[str, int | None] = field(default_factory=dict)
    fastest_peer: str | None = None
    peer_kernels: list[str] = field(default_factory=list)
    interleaved: list[str] = field(default_factory=list)  # who is timed again beside each candidate


class Field:
    def __init__(self, fleet: Fleet, oracle: Oracle, options: Options, cases: list[Case]) -> None:
        """Starts the runners, which import torch while the judge does other work."""
        self._fleet, self._oracle, self._cases = fleet, oracle, cases
        given = oracle.problem.contestants()
        sources = {BASELINE: given.baseline, **given.peers} | ({STARTER: given.starter} if given.starter else {})
        patient = options.model_copy(update={"timeout": None})
        self.members = {name: Contestant(source, fleet.trusted(), oracle, patient) for name, source in sources.items()}
        self.standings: dict[str, Standing] = {}
        self.notes: list[str] = []
        self._libraries = set(given.peers)
        self._is_compiled = self._is_finished = False

    def compile(self, stage: Stage) -> None:
        """Load and check every member once. One that cannot run is left out, with a note."""
        if self._is_compiled:
            return
        loaded = load_together(list(self.members.values()), self._oracle.machine.turns)
        names = list(self.members)
        if self._fleet.roomy and not self._oracle.problem.fills_device:
            with ThreadPoolExecutor(len(names)) as threads:
                failures = list(threads.map(self._compile_aside, names, loaded))
        else:
            failures = [self._compile(name, failure, stage) for name, failure in zip(names, loaded, strict=True)]
        for name, failure in zip(names, failures, strict=True):
            if failure:
                self.notes.append(f"{name} could not run here, so nothing is compared with it: {failure[:300]}")
                self._dismiss(name)
        self._is_compiled = True

    def _compile_aside(self, name: str, load_failure: Failure | None) -> str | None:
        with contextlib.closing(Stage(self._oracle.machine.device)) as stage:
            return self._compile(name, load_failure, stage)

    def _compile(self, name: str, load_failure: Failure | None, stage: Stage) -> str | None:
        if load_failure:
            return load_failure.message
        member = self.members[name]
        try:
            for case in self._cases:
                try:
                    member.call(stage, case, self._oracle.expected(case))
                except Wrong as wrong:
                    if wrong.check == "structure":
                        raise
                    self.notes.append(f"{name} is timed, though it would itself be refused on {describe(case)}.")
            report = member.report()
        except Failure as failure:
            return failure.message
        if report.execution in ("interpreted", "compiled"):
            return "it needs a GPU"
        if name == BASELINE and report.language == "pytorch":
            self._libraries.add(name)
        return None

    def survey(self, stage: Stage) -> None:
        """Time every member once, with the GPU held alone. Keep the runners of those that will be timed again."""
        standings = {}
        for case in self._cases:
            times = {
                name: claims(Series(stage, case, {name: member}).run(_SURVEY_SECONDS / len(self._cases))[name])
                for name, member in self.members.items()
            }
            standing = standings[case.name] = Standing(times)
            ranked = sorted(times, key=lambda name: statistics.median(times[name]))
            peer = standing.fastest_peer = next((name for name in ranked if name in self._libraries), None)
            quick = [name for name in (BASELINE, STARTER) if name in times and min(times[name]) <= _INTERLEAVED_MS]
            standing.interleaved = list(dict.fromkeys([peer, *quick] if peer else quick)) or ranked[:1]
            if peer and self._oracle.machine.is_gpu:
                with called_as(peer):
                    standing.peak_bytes[peer] = self.members[peer].call(stage, case, lead_in=False).peak_bytes
        self.standings = standings  # all or none, so that a survey that failed is made again

    def finish_survey(self, stage: Stage) -> None:
        """The part that other judges on this GPU do not disturb. It is done once."""
        if self._is_finished:
            return
        for case in self._cases:
            standing = self.standings[case.name]
            if standing.fastest_peer and self._oracle.machine.is_gpu:
                with called_as(standing.fastest_peer):
                    trace = self.members[standing.fastest_peer].observe("trace", stage, case).launches
                standing.peer_kernels = [kernel.name[:160] for kernel in launches.by_kernel(trace)[:4]]
        for name in list(self.members):
            if not any(name in standing.interleaved for standing in self.standings.values()):
                self._dismiss(name)
        self._is_finished = True

    def _dismiss(self, name: str) -> None:
        self._fleet.dismiss(self.members.pop(name).runner)
