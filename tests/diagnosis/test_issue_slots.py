"""A warp that is ready, and only waits for its turn to issue, is no sign of latency or of too few warps."""

from agent.diagnosis.kernel import kernel_findings
from sandbox.verdict import KernelProfile

FFT = {  # of a convolution by FFT in registers, on an H100
    "compute_throughput": 59.8,
    "sm_busy": 64.8,
    "dram_throughput": 54.6,
    "issue_slots": 59.8,
    "occupancy": 16.4,
    "occupancy_limit": 19,
    "stall_not_selected": 29.8,
    "stall_no_instruction": 14.0,
}


def findings(**changes):
    return kernel_findings(KernelProfile(name="conv", duration_us=104, metrics=FFT | changes))


def test_warps_that_queue_to_issue_are_limited_by_their_instructions():
    assert findings()[0].limit == "arithmetic"
    assert findings(stall_not_selected=5)[0].limit == "occupancy"


def test_latency_names_a_real_wait():
    latency = next(found for found in findings() if found.limit == "latency")
    assert latency.counter == "stall_no_instruction" and "instruction cache" in latency.helps


def test_a_loop_that_outgrows_the_instruction_cache_is_named_before_occupancy():
    unrolled = dict.fromkeys(("compute_throughput", "sm_busy", "issue_slots", "dram_throughput"), 37.8)
    assert findings(**unrolled, stall_no_instruction=51.5)[0].counter == "stall_no_instruction"
    assert findings(**unrolled)[0].limit == "occupancy"
