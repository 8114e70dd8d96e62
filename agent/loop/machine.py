"""The judge's machine, as one session sees it."""

import textwrap

from agent.errors import UserError
from agent.loop.resources import Resources
from agent.worklog import Segment
from agent.worklog import events as ev
from agent.worklog.privacy import shareable
from problems.spec import ProblemRef, Source
from sandbox.executors.base import ExecutorError, OnPhase
from sandbox.job import Job
from sandbox.verdict import Verdict

_COMPILERS = {
    "triton": ("triton", "install it with `pip install triton` (Linux only), or run kernels elsewhere with --on"),
    "cuda": ("nvcc", "install the CUDA toolkit, or set CUDA_HOME"),
    "tilelang": ("tilelang", "install it with `pip install 'warplog[tilelang]'`"),
}


class Machine:
    def __init__(self, resources: Resources, problem: ProblemRef) -> None:
        self._resources = resources
        self._problem = problem
        self._found: ev.SegmentBegan | None = None

    @property
    def capacity(self) -> int:
        return max(1, self._resources.executor().capacity)

    def inspect(self, on_phase: OnPhase) -> ev.SegmentBegan:
        """Check the machine and the problem, once, and describe a segment measured here."""
        if self._found is None:
            on_phase("checking the machine and the problem")
            options = self._resources.settings.options()
            verdict = self._resources.executor().run(Job(mode="inspect", problem=self._problem, options=options))
            if verdict.status != "ok" or verdict.environment is None:
                raise UserError(verdict.message or "the judge could not describe its machine: run `agent doctor`")
            self._check_compiler(verdict)
            self._found = ev.SegmentBegan(
                environment=verdict.environment,
                size=verdict.size,
                check=verdict.check,
                judged_by=verdict.judged_by,
                notes=[shareable(note) for note in verdict.notes],
            )
        return self._found.restamped()

    def judge(self, kernel: Source, incumbent: Source | None, tune_seconds: float | None, on_phase: OnPhase) -> Verdict:
        """Check, time and profile a kernel. A fault of the harness, or of the link to it, gets a second try."""
        job = Job(
            mode="profile",
            problem=self._problem,
            kernel=kernel,
            incumbent=incumbent,
            options=self._resources.settings.options(),
            tune_seconds=tune_seconds,
            certify=True,
        )
        try:
            verdict = self._resources.executor().run(job, on_phase)
            if verdict.status != "harness_error":
                return verdict
            cause = verdict.message
        except ExecutorError as error:
            cause = str(error)
        on_phase(f"trying again after a fault in the harness: {textwrap.shorten(cause, 120)}")
        return self._resources.executor().run(job, on_phase)

    def _check_compiler(self, verdict: Verdict) -> None:
        language = self._resources.settings.language
        if language and verdict.environment and verdict.judged_by == "warplog":
            tool, remedy = _COMPILERS[language]
            if tool not in verdict.environment.versions:
                raise UserError(f"--language {language} needs {tool} where the kernels run: {remedy}")


def comparable(segment: Segment, found: ev.SegmentBegan) -> bool:
    """Whether what is measured on the machine `found` may be ranked with the figures of `segment`."""
    then = (segment.device, segment.environment.arch, segment.size, segment.check, segment.judged_by)
    return then == (found.environment.device, found.environment.arch, found.size, found.check, found.judged_by)
