"""Timing a candidate that has passed its checks, case by case, beside the baselines and the incumbent."""

import statistics as plain
from collections import Counter

from problems.base import Case
from sandbox.judge.cases.cases import Cases
from sandbox.judge.failure import Failure
from sandbox.judge.runners.loaded_kernel import LoadedKernel, Wrong
from sandbox.judge.runners.shared_buffers import SharedBuffers
from sandbox.judge.timing import case_results, statistics
from sandbox.judge.timing.audit import Audit, audit
from sandbox.judge.timing.baselines import Baselines
from sandbox.judge.timing.duel import INCUMBENT, duel, settled
from sandbox.judge.timing.replicas import Averaged
from sandbox.judge.timing.series import CANDIDATE, Samples, Series, Timed, claims, is_disturbed
from sandbox.verdict import CaseResult, Duel, Timing, Verdict

_HEADLINE_SECONDS, _OTHER_SECONDS = 0.8, 0.3
_FIRST_CHECKS, _SECOND_CHECKS = 3, 2  # the checked calls that a series hides among its own
_SLOW_MS = 200  # a kernel this slow is not called again just for a lesser figure
_TRIES_FOR_QUIET = 3
_BUSY = "Other work was running on the GPU"
_WIDE_SPREAD = 0.1  # of the median; on an idle GPU, the shipped kernels stay within half of this


def spread_notes(case_name: str, timing: Timing) -> list[str]:
    """Other work that comes in bursts can slow most calls, and yet be absent when the judge looks for it."""
    if timing.spread <= _WIDE_SPREAD:
        return []
    return [
        f'On the case "{case_name}" the middle half of the calls differ by {timing.spread:.0%}, so the time is '
        "uncertain. The cause may be other work on the GPU, waits for the host, or work that depends on the values."
    ]


class Measurement:
    """Use it with the GPU held alone."""

    def __init__(
        self,
        cases: Cases,
        baselines: Baselines,
        buffers: SharedBuffers,
        candidate: LoadedKernel,
        incumbent: LoadedKernel | None,
    ) -> None:
        self._cases, self._baselines, self._buffers, self._machine = cases, baselines, buffers, candidate.machine
        self._candidate, self._incumbent = candidate, incumbent
        self._objective = cases.objective
        self._samples: dict[str, Samples] = {}  # the latest series of each case
        self._seeds_used = Counter[str]()  # by case. A kernel could tell a checked input that it has met before

    def fill(self, verdict: Verdict) -> None:
        """Put the figures into `verdict`."""
        timed = self._cases.timed
        for case in timed:
            self._measure(case, _FIRST_CHECKS)
        if self._incumbent:
            verdict.duel = settled(
                self._duel(), self._duel_again, may_run_longer=self._machine.is_gpu and self._is_quick()
            )
        for case in timed:
            if self._seeds_used[case.name] == _FIRST_CHECKS and self._is_in_doubt(case):
                self._confirm(case)
        if any(map(is_disturbed, self._samples.values())):
            if verdict.duel and verdict.duel.promoted and self._is_duel_disturbed():
                raise Failure("harness_error", f"{_BUSY}, so no gain can be shown: try again when it is idle")
            verdict.notes.append(f"{_BUSY}, so these times may be too long.")

        verdict.cases = results = [self._result(case, verdict.notes) for case in timed]
        headline, checked = results[0], self._audit(timed[0])
        verdict.time_ms, verdict.aim = headline.time_ms, self._objective.summary(results)
        verdict.speedup = headline.speedup.value if headline.speedup else None
        verdict.peer_ratio = headline.peer_ratio.value if headline.peer_ratio else None
        verdict.timing_verified = bool(checked and checked.verified)
        verdict.method = case_results.method(self._machine, self._candidate.lead_in_us)
        gate = verdict.gate = self._cases.problem.gate
        if gate and all(result.speedup for result in results):
            verdict.gate_passed = all(result.speedup and result.speedup.value >= gate for result in results)

    def _measure(self, case: Case, checks: int, length: int = 1) -> None:
        hidden = [self._cases.oracle.expected(case, self._seeds_used[case.name] + 1 + n) for n in range(checks)]
        self._seeds_used[case.name] += checks
        rivals = {name: self._baselines.kernels[name] for name in self._baselines.timings[case.name].interleaved}
        kernels: dict[str, Timed] = {CANDIDATE: self._candidate, **rivals}
        if self._incumbent and case in self._objective.cases:
            kernels |= {CANDIDATE: Averaged(self._candidate), INCUMBENT: Averaged(self._incumbent)}
        try:
            seconds = _HEADLINE_SECONDS if case is self._cases.headline else _OTHER_SECONDS
            self._samples[case.name] = Series(self._buffers, case, kernels).run(seconds, hidden, length)
        except Wrong as wrong:
            message = f"Right on its first calls, but wrong in a timed call {wrong.message}"
            raise Wrong(message, check=wrong.check) from None
        for kernel in filter(None, [self._candidate, self._incumbent, *rivals.values()]):
            kernel.make_room()

    def _audit_anew(self, case: Case, length: int) -> Audit | None:
        for _ in range(_TRIES_FOR_QUIET):
            self._measure(case, _SECOND_CHECKS, length)
            if not is_disturbed(self._samples[case.name]):
                break
        return self._audit(case)

    def _confirm(self, case: Case, length: int = 1) -> None:
        """One series alone refuses no kernel. A complaint that first comes up here is dropped if the next is clean."""
        was_in_doubt = self._is_in_doubt(case)
        if (checked := self._audit_anew(case, length)) and checked.complaint:
            if not was_in_doubt and (again := self._audit_anew(case, length)) and not again.doubtful:
                return
            if is_disturbed(self._samples[case.name]):  # the waits that it caused look like hidden work
                raise Failure("harness_error", f"{_BUSY}, so the time could not be verified: try again when it is idle")
            raise Failure("violation", checked.complaint)

    def _duel(self) -> Duel:
        series = [self._samples[case.name] for case in self._objective.cases]
        return duel(self._objective, series, on_gpu=self._machine.is_gpu)

    def _duel_again(self, length: int) -> Duel:
        for case in self._objective.cases:
            self._confirm(case, length)
        return self._duel()

    def _is_quick(self) -> bool:
        return all(
            plain.median(claims(self._samples[case.name][CANDIDATE])) < _SLOW_MS for case in self._objective.cases
        )

    def _is_duel_disturbed(self) -> bool:
        return any(is_disturbed(self._samples[case.name]) for case in self._objective.cases)

    def _audit(self, case: Case) -> Audit | None:
        samples, trusted = self._samples[case.name], self._baselines.timings[case.name].interleaved
        cost, environment = self._cases.cost(case), self._machine.environment
        if not trusted:
            return None
        sizes_vary = self._cases.oracle.sizes_vary(case)
        return audit(samples[CANDIDATE], samples[trusted[0]], cost, environment, sizes_vary=sizes_vary)

    def _is_in_doubt(self, case: Case) -> bool:
        ceilings, checked = self._machine.environment.ceilings, self._audit(case)
        time_ms = statistics.timing(claims(self._samples[case.name][CANDIDATE])).median_ms
        is_below_floor = ceilings and case_results.roofline(self._cases.cost(case), ceilings, time_ms).share > 1
        return bool(is_below_floor or (checked and checked.doubtful))

    def _result(self, case: Case, notes: list[str]) -> CaseResult:
        samples, checked = self._samples[case.name], self._audit(case)
        theirs = self._baselines.timings[case.name]
        result = case_results.case_result(case, self._cases.cost(case), samples, theirs, self._machine)
        result.clock_gap_ms = checked.gap_ms if checked else None
        result.unequal_peers = [name for name in result.peers if name in self._baselines.unequal]
        right = [timing.median_ms for name, timing in result.peers.items() if name not in result.unequal_peers]
        fastest = min([result.time_ms, *right, plain.median(claims(samples.get(INCUMBENT, samples[CANDIDATE])))])
        if result.roofline and result.roofline.estimated and fastest < result.roofline.floor_ms:
            result.roofline = None
            notes.append(f'The estimated floor of the case "{case.name}" is withdrawn: a checked kernel is faster.')
        elif result.roofline and result.roofline.share > 1:
            notes.append(f'On the case "{case.name}" the time is below the cost model\'s floor, in two measurements.')
        if self._machine.is_gpu:
            if result.timing and not self._cases.oracle.sizes_vary(case):
                notes += spread_notes(case.name, result.timing)
            self._add_lesser_figures(case, result)
        return result

    def _add_lesser_figures(self, case: Case, result: CaseResult) -> None:
        """End-to-end time, peak memory, and the time on each input family."""
        candidate, is_slow = self._candidate, result.time_ms > _SLOW_MS
        samples = [candidate.call(self._buffers, case, lead_in=False) for _ in range(1 if is_slow else 5)]
        result.end_to_end_ms = plain.median(claims(samples))
        if result.timing:
            prepares = self._cases.problem.constants
            result.timing.peak_bytes = candidate.peak_bytes(self._buffers, case) if prepares else samples[-1].peak_bytes
        for family in self._cases.own_families() if case is self._cases.headline and not is_slow else ():
            times = claims([candidate.call(self._buffers, family) for _ in range(3)])
            result.family_ms[family.family] = plain.median(times)
        candidate.make_room()
