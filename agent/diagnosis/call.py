"""The diagnosis of a whole call, from whatever a verdict holds: counters, timeline, compiler statistics, roofline."""

from agent.diagnosis import roofline as rooflines
from agent.diagnosis.advice import PHRASES, finding
from agent.diagnosis.coverage import all_kernels, dram_traffic
from agent.diagnosis.evidence import WORTH_A_WORD
from agent.diagnosis.kernel import conclude, kernel_findings
from agent.diagnosis.passes import describe_passes, pass_of
from agent.diagnosis.timeline import launch_overhead
from agent.diagnosis.types import UNCOUNTED_LIBRARY, Diagnosis, Finding, KernelDiagnosis, lead_of
from agent.text import size
from sandbox.profiling.launches import short_name
from sandbox.verdict import CompiledKernel, Profile, Roofline, Verdict

_LAUNCH_BOUND = 0.5  # the share of a call from which launching it outweighs anything inside its kernels
_HEAVY_SPILL = 256  # bytes a thread
_LIBRARY = finding(
    "unknown",
    UNCOUNTED_LIBRARY,
    helps="Compare its time with its arithmetic. If it is near that floor, the gain lies in the work around it.",
)


def diagnose(verdict: Verdict) -> Diagnosis | None:
    """None for a kernel that failed, and for one of which nothing was measured on a GPU."""
    profile = verdict.profile or Profile(source="timeline", note="The kernel was not profiled.")
    roofline = verdict.cases[0].roofline if verdict.cases else None
    if verdict.status != "ok" or not (profile.kernels or profile.timeline or roofline):
        return None
    kernels = _kernels(profile, verdict.compiled, roofline)
    overhead, launching = launch_overhead(profile, verdict.time_ms) or (0.0, None)
    findings = [launching] if launching and overhead >= WORTH_A_WORD else []
    moved = dram_traffic(profile)
    if roofline and verdict.time_ms:
        ceilings = verdict.environment.ceilings if verdict.environment else None
        excess = rooflines.excess_traffic(roofline, moved, ceilings.copy_gbps if ceilings else None, verdict.time_ms)
        findings += [excess] if excess else []

    lead = lead_of(kernels)
    if launching and overhead >= _LAUNCH_BOUND:
        subject, first = "The call", launching
    elif lead:
        subject, first = _subject(lead, len(kernels), profile), lead.findings[0]
    else:
        subject, first = "The call", _without_counters(None, roofline)[0]
    return Diagnosis(
        limit=first.limit,
        headline=f"{subject} is limited by {PHRASES[first.limit]}: {first.because}.",
        counter=first.counter,
        kernels=kernels,
        findings=findings,
        roofline=rooflines.describe(roofline, moved) if roofline else "",
        passes=describe_passes(profile),
        missing=lead.missing if lead else [],
        note=profile.note,
        source=profile.source if verdict.profile else "none",
    )


def _subject(kernel: KernelDiagnosis, of: int, profile: Profile) -> str:
    name = short_name(kernel.name)
    where = f", in {passes}" if (passes := pass_of(name, profile)) else ""
    return name if of == 1 else f"{name} ({kernel.share:.0%} of the kernels' time{where})"


def _kernels(profile: Profile, compiled: list[CompiledKernel], roofline: Roofline | None) -> list[KernelDiagnosis]:
    kernels = all_kernels(profile)
    total = sum(covered.duration_us for covered in kernels)
    diagnoses, from_libraries = [], {short_name(launch.name) for launch in profile.timeline if launch.library}
    for covered in kernels:
        kernel = covered.kernel
        findings = kernel_findings(kernel)
        if not kernel.metrics and findings[0].limit == "unknown":
            own = next((item for item in compiled if short_name(item.name) == short_name(kernel.name)), None)
            findings = _without_counters(own, roofline if covered.duration_us >= total / 2 else None)
            if findings[0].limit == "unknown" and short_name(kernel.name) in from_libraries:
                findings = [_LIBRARY]
        diagnoses.append(conclude(covered, findings, total))
    return diagnoses


def _without_counters(compiled: CompiledKernel | None, roofline: Roofline | None) -> list[Finding]:
    """What can be said of a kernel from the compiler's report and, if it takes most of the call, from the roofline."""
    findings = [near] if roofline and (near := rooflines.near_floor(roofline)) else []
    spilled = (compiled.spill_bytes or 0) if compiled else 0
    if not findings and spilled < _HEAVY_SPILL:
        share = f", and the call is at {rooflines.reached(roofline)} of its floor" if roofline else ""
        findings.append(finding("unknown", f"there are no hardware counters{share}"))
    if spilled:
        because = f"the compiler puts {size(spilled)} a thread in local memory (how often it is used was not counted)"
        findings.append(finding("local_memory", because))
    return findings
