"""What a judge answers. Plain JSON that is stored in work logs: add fields with defaults, and never change one."""

from typing import Any, Literal

from pydantic import BaseModel

from problems.spec import Source
from sandbox.job import Check, Isolation

Status = Literal["ok", "wrong", "compile_error", "crashed", "timeout", "violation", "unsupported", "harness_error"]
FAILURES = ("wrong", "compile_error", "crashed", "timeout", "violation")  # the statuses that are the kernel's own fault
FAILS_ON_GPU = "fails on a GPU"  # in the message of an `unsupported` verdict that is known to be the kernel's fault
Language = Literal["pytorch", "triton", "cuda", "tilelang"]


class Ceilings(BaseModel):
    """The best rates that were measured on this GPU."""

    copy_gbps: float  # a device-to-device copy in GB/s, counting bytes read plus bytes written
    tflops: dict[str, float]  # a library's matrix product in TFLOP/s, by precision: fp16, tf32, fp32
    launch_us: float  # the time of an empty kernel between two CUDA events


class Environment(BaseModel):
    """The machine that ran the kernel."""

    device: str  # the GPU's name, or "cpu"
    arch: str | None = None  # the GPU's compute capability, such as "sm_90"
    sm_count: int | None = None  # the number of streaming multiprocessors
    memory_bytes: int | None = None  # the size of the device's memory
    l2_bytes: int | None = None  # the size of the L2 cache
    shared_bytes: int | None = None  # the most shared memory that one block may have
    versions: dict[str, str] = {}  # of those installed: python, torch, triton, cuda, cudnn, driver, nvcc, ncu, ...
    isolation: Isolation | None = None  # the [sandbox](sandbox.md) that confined the kernel
    ceilings: Ceilings | None = None  # the best rates that were measured on this GPU


class Checks(BaseModel):
    """The [checks of correctness](harness.md#equal-work). Each is true, false, or null if it did not run."""

    structure: bool | None = None  # the output has the reference's type, shape, dtype and device
    inputs_unchanged: bool | None = None  # the kernel wrote to no input, apart from declared output arguments
    accuracy: bool | None = None  # the output is close to the float64 reference, on secret seeds at the timed shapes
    shapes: bool | None = None  # the output is also right on small and ragged shapes
    families: bool | None = None  # the output is also right on inputs chosen to expose shortcuts
    published: bool | None = None  # the problem's own tolerance holds on its published test case
    sanitizer: bool | None = None  # compute-sanitizer ran all of the kernel's own timed code, and found no memory error
    new_outputs: bool | None = None  # no call returned the memory of an earlier call's output
    neighbours: bool | None = None  # the output is also right on large shapes that the problem allows but does not list


class Accuracy(BaseModel):
    """The kernel's error on one case against the float64 reference, in the output that is nearest to its limit."""

    case: str  # the case's name
    relative_l2: float  # the L2 norm of the error, divided by that of the right output
    allowed_l2: float  # the largest `relative_l2` that passes
    worst: float  # the largest error of one element, in the output's own units
    allowed_worst: float  # the largest `worst` that passes


class Timing(BaseModel):
    """The timed calls of one kernel on one case."""

    median_ms: float  # the median time of a call
    low_ms: float  # the first quartile
    high_ms: float  # the third quartile
    calls: int  # how many calls were timed
    peak_bytes: int | None = None  # the most device memory allocated through torch in a call, not counting inputs

    @property
    def spread(self) -> float:
        """The interquartile range, as a share of the median."""
        return (self.high_ms - self.low_ms) / self.median_ms


FEWEST_FOR_AN_INTERVAL = 6  # calls; the range of fewer holds their median with less than 95% confidence


class Ratio(BaseModel):
    """Another kernel's time divided by this kernel's. Above 1, this kernel is faster."""

    value: float  # the ratio of the median times
    low: float  # the lower end of its 95% confidence interval; with under six calls, of its range
    high: float  # the upper end of that interval or range
    interleaved: bool = True  # whether the two kernels took turns; if false, the other one was timed earlier


class Roofline(BaseModel):
    """The [floor](diagnosis.md#the-roofline): the least time that the problem's work can take on this GPU."""

    flops: float  # the floating-point operations of the problem as it is stated
    bytes_needed: float  # the bytes that any kernel must read and write
    floor_ms: float  # the least possible time
    floor_flops: float  # the operations that the floor counts: those of the cheapest known algorithm
    bound: Literal["memory", "arithmetic", "launch"]  # what sets the floor
    unit: str  # the precision whose measured rate the floor uses: fp16, tf32 or fp32
    share: float  # the floor divided by the measured time; 1 means that the kernel reached the floor
    assumes: str = ""  # the algorithm that the floor assumes
    estimated: bool = False  # true if the work was counted by running the reference, not declared by the problem


class CaseResult(BaseModel):
    """The measurements on one timed shape."""

    name: str  # the case's name
    params: dict[str, int | float | str | bool | None] = {}  # the arguments of the input generator, such as sizes
    time_ms: float  # the median time of a call
    timing: Timing | None = None  # the quartiles of that time, and the peak memory
    end_to_end_ms: float | None = None  # the time of a call and its synchronisation, on the host's clock
    transfer_ms: float | None = None  # the time to copy inputs in and the output back, at the pinned-memory rate
    baseline: Timing | None = None  # the time of the problem's baseline
    peers: dict[str, Timing] = {}  # the time of each peer, by name; a peer is a library's version, such as cuBLAS
    fastest_peer: str | None = None  # the name of the fastest peer that was measured
    unequal_peers: list[str] = []  # the peers that are timed although they fail the check themselves
    peer_kernels: list[str] = []  # the GPU kernels that the fastest peer launched
    speedup: Ratio | None = None  # the baseline's time divided by this kernel's
    peer_ratio: Ratio | None = None  # the fastest peer's time divided by this kernel's
    tflops: float | None = None  # the problem's operations divided by the time, in TFLOP/s
    gbps: float | None = None  # the bytes that must be read and written, divided by the time, in GB/s
    roofline: Roofline | None = None  # the least possible time, and how near the kernel comes to it
    family_ms: dict[str, float] = {}  # the time on each special kind of input, such as all values equal
    starter_ms: float | None = None  # the starting kernel's time, where the problem reports the gain in two parts
    clock_gap_ms: float | None = None  # time that the judge's own clock saw and the kernel's reported time leaves out


class Neighbour(BaseModel):
    """The kernel on a [neighbour](harness.md#neighbours): a shape that the problem allows but does not list."""

    params: dict[str, int | float | str | bool | None]  # the arguments of the input generator, drawn in secret
    time_ms: float  # the median time of a call
    baseline_ms: float | None = None  # the baseline's time on the same shape
    speedup: float | None = None  # the baseline's time divided by this kernel's
    cliff: bool = False  # true if the kernel takes over twice as long as its time on the first timed shape suggests
    incumbent_ms: float | None = None  # the time of the best kernel so far; measured only on a cliff


class Aim(BaseModel):
    """The [one time to lower](harness.md#the-aim), for a problem that is ranked on several shapes."""

    kind: Literal["weighted total", "geometric mean"]  # how the shapes' times are combined
    weights: dict[str, float]  # the weight of each case that counts, by name
    time_ms: float  # the combined time
    speedup: float | None = None  # the baseline's combined time divided by this kernel's
    peer_ratio: float | None = None  # the same for the fastest peer on each shape


class Duel(BaseModel):
    """This kernel and the best one so far (the incumbent), timed in turns: on `aim`, or else the first timed shape."""

    incumbent_ms: float  # the incumbent's median time
    ratio: Ratio  # the incumbent's time divided by this kernel's
    promoted: bool  # whether this kernel won by more than the noise; its times are then from a later series


class CompiledKernel(BaseModel):
    """What the compiler reports of one GPU kernel."""

    name: str  # the kernel function's name
    registers: int | None = None  # registers per thread
    spill_bytes: int | None = None  # the stack frame per thread: register spills and local arrays
    shared_bytes: int | None = None  # shared memory per block; for CUDA, only the static part


class Launch(BaseModel):
    """One kernel, copy or fill on the device during one call."""

    name: str  # the name that the profiler gives it
    start_us: float  # when it began, counted from the call's first launch
    duration_us: float  # how long it ran
    stream: int = 0  # the CUDA stream that it ran on
    library: bool = False  # true if it comes from cuBLAS, cuDNN or torch rather than from the kernel's file
    backward: bool = False  # true if it is part of the backward pass, in a problem with `GRADIENTS`
    variant: str = ""  # its registers, shared memory and block size, which tell apart kernels of one name


class HotLine(BaseModel):
    """A [source line](diagnosis.md#hot-lines) at which ncu's sampler often found a warp."""

    line: int  # its number, from 1
    text: str  # the line, without its indentation
    share: float  # of all the samples of the launch
    stalls: dict[str, float] = {}  # its commonest stall reasons, each as a share of the line's samples
    file: str = ""  # only from a saved report. In a verdict, it is the kernel's file


class KernelProfile(BaseModel):
    """All the launches of one GPU kernel during one call."""

    name: str  # the kernel function's name
    launches: int = 1  # how many launches are grouped here
    duration_us: float  # their total time
    metrics: dict[str, float] = {}  # hardware counters, by [key](diagnosis.md#the-profile)
    hot_lines: list[HotLine] = []  # of its longest launch, the hottest first


class Profile(BaseModel):
    """Where one call spends its time. Use these times to find a bottleneck, not to compare kernels."""

    source: Literal["ncu", "timeline", "queue"]  # Nsight Compute, the launch timeline alone, or the course's queue
    kernels: list[KernelProfile] = []  # the GPU kernels of the call, longest first
    timeline: list[Launch] = []  # the launches in order
    launches: int | None = None  # the number of launches in the whole call, if `timeline` holds only the first
    pass_us: list[float] = []  # the total of the forward launches and of the backward ones, if `timeline` is cut
    note: str = ""  # why counters are missing, or what was left out
    report_base64: str | None = None  # the `.ncu-rep` file. Left out of `--json`; a work log saves it as a file


class Trial(BaseModel):
    """One setting that a sweep considered."""

    values: dict[str, int | float | str | bool]  # the value of each knob
    status: Status | Literal["not_tried"]  # how the setting fared
    time_ms: float | None = None  # its time, if it was timed
    message: str = ""  # why it failed, if it did


class Tuning(BaseModel):
    """A [sweep](harness.md#tuning) of the kernel's `TUNE` table. The rest of the verdict is about `source`."""

    source: Source  # the kernel's file with the best values written in, as `code` and `suffix`
    best: dict[str, int | float | str | bool]  # the value that was chosen for each knob
    trials: list[Trial]  # the settings, and how each fared
    seconds: float  # how long the sweep took
    note: str = ""  # how many settings were left untried, if time ran out


class Rules(BaseModel):
    """What the judge derived from the problem. A prompt states these."""

    tolerance: str = ""  # the published check in words, where that check decides
    families: dict[str, str] = {}  # each kind of hard input, and what it changes
    free_sizes: dict[str, str] = {}  # each size that neighbours vary, and the values that it may take


class CheckedCall(BaseModel):
    """A kind of call on which the kernel was right. An [export](export.md#the-record) runs it only on such calls."""

    params: dict[str, int | float | str | bool | None]  # the arguments of the input generator
    arguments: list[Any]  # each item of `data` as text, such as `float32[9, 200]` or `1e-06`, in its lists and dicts
    result: Any = None  # what the kernel returns, in the same form


class Verdict(BaseModel):
    """The result of judging one kernel. Times are null unless `status` is `ok` and the kernel was timed."""

    status: Status  # `ok`, or [what went wrong](harness.md#statuses)
    message: str = ""  # the result in words: for a failure, where and why
    problem: str = ""  # the problem's name
    device: str = ""  # the GPU's name, or "cpu"
    time_ms: float | None = None  # the median time of a call on the first timed shape
    speedup: float | None = None  # the baseline's time divided by this kernel's
    peer_ratio: float | None = None  # the time of the fastest peer measured, divided by this kernel's
    checks: Checks = Checks()  # which checks of correctness passed
    timing_verified: bool = False  # whether a [second clock](harness.md#why-a-time-can-be-believed) confirmed the time
    gate: float | None = None  # the speed-up that the problem asks for on every timed shape, if it sets one
    gate_passed: bool | None = None  # whether the kernel reached `gate`; this does not change `status`
    check: Check = "equal-work"  # the rule of correctness that was applied (`--check`)
    size: Literal["small", "full"] | None = None  # the size that the problem ran at (`--size`)
    judged_by: Literal["warplog", "course"] = "warplog"  # Warplog's own judge, or the course's queue
    language: Language | None = None  # the kernel's language, going by what it compiled or launched
    execution: Literal["gpu", "cpu", "interpreted", "compiled"] | None = None  # how it ran; `compiled` means not run
    cases: list[CaseResult] = []  # the measurements on each timed shape; the first gives `time_ms`
    aim: Aim | None = None  # the combined time, if the problem is ranked on several shapes
    neighbours: list[Neighbour] = []  # the times on unlisted shapes; none if the kernel was slower in its duel
    unchecked: list[str] = []  # the listed shapes that were not run, being too large for the small size
    one_shape_only: list[str] = []  # GPU kernels of a timed call that no other shape launched; set with the sanitizer
    overwrites_upstream: bool = False  # its backward pass writes over an upstream gradient, which an export must copy
    rules: Rules | None = None  # the hard inputs, the free sizes and the tolerance that the judge derived
    accuracy: list[Accuracy] = []  # the measured and the allowed error on each checked case
    checked_calls: list[CheckedCall] = []  # for a problem file or KernelBench. Left out of `--json`
    duel: Duel | None = None  # the comparison with the best kernel so far, if there was one
    compiled: list[CompiledKernel] = []  # the registers, spills and shared memory of each compiled GPU kernel
    compile_s: float | None = None  # seconds to import the file and make its first call on the first timed shape
    library_share: float | None = None  # the share of the GPU time, 0 to 1, spent in cuBLAS, cuDNN or torch
    profile: Profile | None = None  # the launch timeline, and hardware counters if they were collected
    tuning: Tuning | None = None  # the sweep of the kernel's `TUNE` table, if there was one
    environment: Environment | None = None  # the GPU and the software versions
    seeds: list[int] = []  # the seeds of the checked inputs, which the kernel never sees
    method: str = ""  # how the times were measured, in words
    output: str = ""  # what the kernel printed while it was loaded and checked: at most 2,000 characters from each end
    notes: list[str] = []  # what was not measured or checked, and why
    seconds: dict[str, float] = {}  # how long the judging took, by phase
    answer: dict[str, Any] | None = None  # the result of a job on a whole model. Left out of `--json`

    @property
    def aim_ms(self) -> float | None:
        """The time to lower: the aim's, or else that of the first timed shape."""
        return self.aim.time_ms if self.aim else self.time_ms

    @property
    def won_duel(self) -> bool | None:
        """None if it had no duel. A winner may still not be promoted: only a winner meets the incumbent on a cliff."""
        return self.duel.promoted or any(each.incumbent_ms for each in self.neighbours) if self.duel else None

    def as_json(self) -> dict[str, Any]:
        """For a user or a script: all but the profiler's report file and the checked calls."""
        hidden: dict[str, Any] = {"profile": {"report_base64"}, "checked_calls": True, "answer": True}
        return self.model_dump(mode="json", exclude=hidden)
