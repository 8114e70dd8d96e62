"""A diagnosis and the outcome of a prediction. Both are stored in work logs: add fields with defaults, change none."""

from typing import Literal

from pydantic import BaseModel

Limit = Literal[
    "dram_bandwidth",
    "cache_bandwidth",
    "tensor_cores",
    "arithmetic",
    "uncoalesced",
    "bank_conflicts",
    "atomics",
    "local_memory",
    "small_grid",
    "occupancy",
    "latency",
    "barriers",
    "divergence",
    "launch_overhead",
    "unknown",
]

UNCOUNTED_LIBRARY = "it is a library's kernel, and has no counters"
_LEADS = 0.1  # the share of a call from which a kernel may speak for it


class Finding(BaseModel):
    """One thing that costs time."""

    limit: Limit
    because: str  # a clause with the numbers, without a full stop
    helps: str  # what usually helps
    counter: str | None = None  # the metric key that shows it


class KernelDiagnosis(BaseModel):
    """What limits one kernel. `limit` and `because` are those of the first finding."""

    name: str
    limit: Limit
    because: str
    findings: list[Finding] = []  # the weightiest first
    launches: int = 1
    duration_us: float = 0.0  # of all its launches, under the profiler; extrapolated if only some were counted
    share: float = 1.0  # of the time of all kernels
    missing: list[str] = []  # keys of absent metrics that could change the answer


def lead_of(kernels: list[KernelDiagnosis]) -> KernelDiagnosis | None:
    """The kernel that speaks for a call: the longest, unless that is a library's of which nothing is known."""
    known = (kernel for kernel in kernels if kernel.because != UNCOUNTED_LIBRARY and kernel.share >= _LEADS)
    return next(known, kernels[0] if kernels else None)


class Diagnosis(BaseModel):
    """What limits one call."""

    limit: Limit
    headline: str  # one sentence: the limit, and the number that shows it
    counter: str | None = None  # the metric key behind the headline
    kernels: list[KernelDiagnosis] = []  # longest first
    findings: list[Finding] = []  # about the call as a whole: launches, gaps, bytes moved against bytes needed
    roofline: str = ""  # a sentence: the floor, the share of it reached, and bytes moved against bytes needed
    passes: str = ""  # a sentence: the time of the forward and of the backward pass, in a problem with gradients
    missing: list[str] = []  # as for `lead`
    note: str = ""  # why counters are missing, or what was cut
    source: Literal["ncu", "timeline", "queue", "none"] = "none"

    @property
    def lead(self) -> KernelDiagnosis | None:
        return lead_of(self.kernels)


class Outcome(BaseModel):
    """A step's prediction, held against the measurement."""

    result: Literal["confirmed", "partly", "refuted", "untested"]
    summary: str  # the figures in a sentence or two, without the result
    predicted_ms: float | None = None
    before_ms: float | None = None
    measured_ms: float | None = None
    counter: str | None = None  # the metric key that the hypothesis blamed
    counter_before: float | None = None
    counter_after: float | None = None
