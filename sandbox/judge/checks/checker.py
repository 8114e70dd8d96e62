"""The checks of a candidate before it is timed. Each part is reported on its own."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from problems.base import Case
from sandbox.judge.cases.cases import Cases
from sandbox.judge.checks.comparison import least_accurate
from sandbox.judge.failure import Failure
from sandbox.judge.runners.loaded_kernel import LoadedKernel, Wrong
from sandbox.judge.runners.pool import share_compiled
from sandbox.judge.runners.shared_buffers import SharedBuffers
from sandbox.verdict import Accuracy, Checks

_MOST_COMPLAINTS = 2
_ONE_BY_ONE = (
    "\nIn this check the result came from a call under torch.no_grad(), and each gradient from a call in which no "
    "other argument required one, as with frozen weights."
)


class Checker:
    def __init__(self, cases: Cases, buffers: SharedBuffers, side_buffers: SharedBuffers) -> None:
        self._cases, self._buffers, self._side_buffers = cases, buffers, side_buffers
        self._is_strict = cases.check == "equal-work"
        self._complaints: dict[str, str] = {}  # the first for each part
        self.checks = Checks()
        self.family_seconds = 0.0
        self.accuracy: dict[str, Accuracy] = {}  # the largest error on each case

    def run(self, candidate: LoadedKernel, second: LoadedKernel | None = None) -> None:
        """Raises unless every part passes. `second` is the same file in another runner, to compile alongside."""
        with ThreadPoolExecutor(1) as thread:
            aside = thread.submit(self._shapes, second, self._side_buffers) if second else None
            try:
                self._at_full_size(candidate)
                if aside is None:
                    self._shapes(candidate, self._buffers)
                else:
                    aside.result()
            except Failure:
                if not self._complaints:  # a wrong answer that came first is the more useful news
                    raise
            finally:
                if second:
                    second.runner.stop()
                    share_compiled(second.runner.confined.cache, candidate.runner.confined.cache)
                    candidate.seeds += second.seeds
        if self._complaints:
            raise Failure("wrong", self._message())

    def _at_full_size(self, candidate: LoadedKernel) -> None:
        # The published cases lie at other addresses than the rest, which shows up a pointer kept from an earlier call.
        self._part("published", candidate, self._buffers, self._cases.suite.published, slack=True)
        self._part("accuracy", candidate, self._buffers, self._cases.timed)
        started = time.monotonic()
        self._part("families", candidate, self._buffers, self._cases.families())
        self.family_seconds = time.monotonic() - started

    def _shapes(self, kernel: LoadedKernel, buffers: SharedBuffers) -> None:
        """Each shape twice: an autotuner's trials on the first call can fill in what the chosen kernel leaves out."""
        for number in (0, 1) if self._is_strict else ():
            self._part("shapes", kernel, buffers, self._cases.suite.shapes, number)
        if self._is_strict and self._cases.problem.gradients and not self._complaints:
            self._part("shapes", kernel, buffers, (self._cases.suite.shapes or self._cases.timed)[:1], one_by_one=True)

    def another_seed(self, candidate: LoadedKernel) -> None:
        """For a kernel that will not be timed, in place of the calls that timing would have checked."""
        self._part("accuracy", candidate, self._buffers, [self._cases.headline], 1)
        if self._complaints:
            raise Failure("wrong", self._message())

    def _part(
        self,
        part: str,
        kernel: LoadedKernel,
        buffers: SharedBuffers,
        cases: Sequence[Case],
        number: int = 0,
        *,
        slack: bool = False,
        one_by_one: bool = False,
    ) -> None:
        for case in cases:
            if part in self._complaints:
                return
            try:
                expected = self._cases.oracle.expected(case, number)
                kernel.call(buffers, case, expected, audit=True, slack=slack, one_by_one=one_by_one)
                self._passed("structure", part, *["inputs_unchanged"] * self._is_strict)
                self._passed(*["new_outputs"] * self._cases.problem.needs_new_outputs)
            except Wrong as wrong:
                wrong.message += _ONE_BY_ONE * one_by_one
                self._complaints.setdefault(wrong.check or part, wrong.message)
                setattr(self.checks, wrong.check or part, False)
                if wrong.check == "structure":
                    self._complaints[part] = wrong.message
                    setattr(self.checks, part, False)
                    return
                self._passed("structure")
                if wrong.comparison and wrong.comparison.complaint:
                    setattr(self.checks, part, False)
                else:
                    self._passed(part)
            kernel.make_room()
            if found := kernel.comparison.accuracy:
                self.accuracy[found.case] = least_accurate(self.accuracy.get(found.case), found) or found

    def _passed(self, *parts: str) -> None:
        for part in parts:
            if getattr(self.checks, part) is None:
                setattr(self.checks, part, True)

    def _message(self) -> str:
        order = ("structure", "inputs_unchanged", "accuracy", "published", "families", "shapes", "new_outputs")
        found = list(dict.fromkeys(self._complaints[part] for part in order if part in self._complaints))
        text = "\nAlso wrong ".join(found[:_MOST_COMPLAINTS])
        if self.checks.published and self._is_strict and "new_outputs" not in self._complaints:
            return f"Passes the published check, but is wrong {text}\n(--check published judges by that check alone.)"
        return f"Wrong {text}"
