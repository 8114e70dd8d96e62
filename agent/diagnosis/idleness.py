"""Rules for a GPU that is not kept busy."""

from agent.diagnosis.advice import finding
from agent.diagnosis.evidence import SATURATED, Counters, Evidence, Rank, waste
from agent.diagnosis.summary import occupancy_limiter, top_stalls
from agent.diagnosis.types import Finding
from sandbox.profiling.metrics import STALL_REASONS

BRIEF_US = 4.0  # an empty kernel lasts about 2 us under the profiler
_FEW_WARPS = 0.3  # occupancy below which warps seldom cover each other's waits
_TINY_BLOCK = 64  # threads
_SMALLER_LOOP = "Fit the hot loop into the instruction cache: unroll less, and let an SM's warps run the same code."


def _starved(c: Counters, weight: float, found: Finding) -> Evidence:
    return Evidence(Rank.STARVATION if c.busiest < SATURATED else Rank.MINOR, weight * (1 - c.busiest), found)


def brief(c: Counters) -> Evidence | None:
    if c.launch_us >= BRIEF_US or c.busiest >= SATURATED:
        return None
    because = f"a launch lasts only {c.launch_us:.1f} us, most of which any launch costs"
    if c.kernel.launches > 1:
        because += f", and there are {c.kernel.launches}"
    return Evidence(Rank.WASTE, 2.0, finding("launch_overhead", because))


def empty_sms(c: Counters) -> Evidence | None:
    """Too few blocks, or a few that outlast the rest."""
    blocks, sms = c["grid_blocks"], c["sm_count"]
    if 0 < blocks < sms:
        used, because, key = blocks / sms, f"{blocks:.0f} blocks leave most of {sms:.0f} SMs empty", "grid_blocks"
        if used > 0.5:
            because = f"{blocks:.0f} blocks leave {sms - blocks:.0f} of {sms:.0f} SMs empty"
    elif c.launch_us < 5 * BRIEF_US:  # starting and draining leave any short kernel's SMs idle for a while
        return None
    elif "sm_active" in c:
        used, key = c.share("sm_active"), "sm_active"
        because = f"an SM has work for only {used:.0%} of the time, as the last blocks run alone"
    elif c["sm_busy"] > c["compute_throughput"] > 0:  # the first is over an SM's active time, the second over all
        used, key = c["compute_throughput"] / c["sm_busy"], "compute_throughput"
        because = (
            f"SM_Busy is {1 / used:.1f} times Compute_Throughput, so an SM has work at most {used:.0%} of the time"
        )
    else:
        return None
    return waste(min(1 - used, 1 - c.share("dram_throughput")), finding("small_grid", because, key))


def few_warps(c: Counters) -> Evidence | None:
    """Few warps an SM: because no more fit, the grid has no more, or blocks cannot be started fast enough."""
    achieved, limit = c.share("occupancy"), c.share("occupancy_limit")
    if not 0 < achieved < _FEW_WARPS or c.busiest >= 0.8:
        return None
    weight = 1 - achieved
    if 0 < c["waves"] <= 0.5:
        because = f"the grid fills only {c['waves']:.2f} of a wave, so occupancy is {achieved:.0%}"
        because += f" of a possible {limit:.0%}" if "occupancy_limit" in c else ""
        return _starved(c, weight, finding("small_grid", because, "waves"))
    if limit > 1.3 * _FEW_WARPS:
        if not 0 < c["block_threads"] <= _TINY_BLOCK or c["waves"] < 4:
            return None
        because = (
            f"occupancy is {achieved:.0%}, as blocks of {c['block_threads']:.0f} threads end as fast as they start"
        )
        return _starved(c, weight, finding("occupancy", because, helps="Give each block more threads or more work."))
    because = f"occupancy is {achieved:.0%}"
    if "occupancy_limit" in c:
        because += f", held to {limit:.0%} by {occupancy_limiter(c.kernel.metrics) or 'the launch'}"
    if c["tensor_pipe"] >= 10:  # tensor-core kernels hide latency by pipelining, and are meant to have few warps
        return Evidence(Rank.MINOR, 0.1, finding("occupancy", because))
    return _starved(c, weight, finding("occupancy", because))


def barriers(c: Counters) -> Evidence | None:
    waiting = c.stalled("barrier", "membar")
    if waiting < 0.3 or c.busiest >= 0.8:
        return None
    key = max("stall_barrier", "stall_membar", key=c.share)
    where = "at barriers" if key == "stall_barrier" else "at memory fences"
    return _starved(c, 1.5 * waiting, finding("barriers", f"warps spend {c.share(key):.0%} of their time {where}", key))


def instruction_fetch(c: Counters) -> Evidence | None:
    """It outranks low occupancy: more warps, each at another place in the code, would only fetch more."""
    waiting = c.share("stall_no_instruction")
    if waiting < 0.25 or c.busiest >= SATURATED or c.launch_us < 5 * BRIEF_US:  # a short kernel's code is always cold
        return None
    because = f"warps spend {waiting:.0%} of their time waiting for instruction fetch"
    return _starved(c, 1 + waiting, finding("latency", because, "stall_no_instruction", _SMALLER_LOOP))


def latency(c: Counters) -> Evidence | None:
    if c.busiest >= SATURATED or "compute_throughput" not in c or "dram_throughput" not in c:
        return None
    because = f"no unit is busy (arithmetic {c.compute:.0%}, memory {c.memory:.0%})"
    key = next((key for key in top_stalls(c.kernel.metrics) if key != "stall_not_selected"), None)  # that warp is ready
    if key:
        because += f", and warps spend {c.share(key):.0%} of their time waiting for {STALL_REASONS[key[6:]]}"
    helps = _SMALLER_LOOP if key == "stall_no_instruction" else None
    if c["tensor_pipe"] >= 10:
        because += f"; the tensor cores are {c.share('tensor_pipe'):.0%} busy"
        helps = (
            "Keep the tensor cores fed: deeper asynchronous loads, larger tiles, other work overlapped with products."
        )
    return Evidence(Rank.WAITING, 1 - c.busiest, finding("latency", because, key or "compute_throughput", helps))


RULES = (brief, empty_sms, few_warps, barriers, instruction_fetch, latency)
