"""Rules for a unit that runs near its peak."""

import re

from agent.diagnosis.advice import finding
from agent.diagnosis.evidence import SATURATED, Counters, Evidence, Rank
from agent.diagnosis.types import Finding
from agent.text import size

_NOTABLE = 0.35
_QUEUED = 0.3  # of the warps' time spent waiting for a busy pipe
_CROWDED, _PASSED_OVER = 0.5, 0.2  # issue slots in use, and the warps' time spent waiting for one
_PIPES = {
    "fma_pipe": "the FMA pipe is",
    "alu_pipe": "the integer and logic pipe is",
    "fp64_pipe": "the float64 pipe is",
    "special_pipe": "the special-function pipe (exp, rsqrt, conversions) is",
    "issue_slots": "the instruction issue slots are",
}
_TENSOR_LIBRARY = re.compile(r"nvjet|tensorop|[hgw]mma|[hs]16816|[hs]1688|gemm_(b?f16|tf32)|flash|fmha|sdpa")


def _busy(share: float, found: Finding) -> Evidence | None:
    if share < _NOTABLE:
        return None
    return Evidence(Rank.SATURATION if share >= SATURATED else Rank.MINOR, share, found)


def dram(c: Counters) -> Evidence | None:
    share = c.share("dram_throughput")
    because = f"DRAM runs at {share:.0%} of its peak"
    if c.has("dram_read", "dram_write"):
        because += f", reading {size(c['dram_read'])} and writing {size(c['dram_write'])}"
    return _busy(share, finding("dram_bandwidth", because))


def caches(c: Counters) -> Evidence | None:
    key = "l1_cache_throughput" if c.only_streams else max("l1_cache_throughput", "l2_cache_throughput", key=c.share)
    share = c.share(key)
    level = "L2" if key.startswith("l2") else "L1"
    if level == "L1" and c.share("shared_pipe") > share / 2:
        level = "shared memory"
    because = f"{level} runs at {share:.0%} of its peak"
    if "dram_throughput" in c:
        because += f", with DRAM at {c.share('dram_throughput'):.0%}"
    if level != "shared memory" and c["l2_to_l1_traffic"] > 2 * c["dram_read"] > 0:
        because += f"; L2 delivers {size(c['l2_to_l1_traffic'])} for {size(c['dram_read'])} read from DRAM"
    # Whatever streams from DRAM passes through L2, and wgmma reads its operands from shared memory.
    passing = c.share("dram_throughput") if level == "L2" else c.share("tensor_pipe")
    if passing >= max(SATURATED, 0.8 * share):
        return None
    return _busy(share, finding("cache_bandwidth", because, key))


def pipes(c: Counters) -> Evidence | None:
    """The busiest pipe. Where pipes were not counted one by one, only a library kernel's name can tell which it is."""
    key = max("tensor_pipe", *_PIPES, key=c.share)
    if c.share(key) < 0.8 * c.compute:
        because = f"the SMs' busiest pipe runs at {c.compute:.0%} of its peak"
        if "tensor_pipe" not in c and _TENSOR_LIBRARY.search(c.kernel.name.lower()):
            because += ", and the name is that of a tensor-core kernel"
            return _busy(c.compute, finding("tensor_cores", because, "sm_busy"))
        return _busy(c.compute, finding("arithmetic", because, "sm_busy"))
    if key == "tensor_pipe" or c.share("tensor_pipe") >= SATURATED:
        because = f"the tensor cores are busy {c.share('tensor_pipe'):.0%} of the time"
        queued = c.stalled("math_pipe_throttle")
        if _NOTABLE <= c.share(key) < SATURATED and queued >= _QUEUED:  # on Hopper only wgmma can reach the peak
            because += f", and warps spend {queued:.0%} of theirs queueing for them"
            return _busy(SATURATED, finding("tensor_cores", because))
        return _busy(c.share(key), finding("tensor_cores", because))
    because = f"{_PIPES[key]} {c.share(key):.0%} busy"
    if "tensor_pipe" in c:
        because += f", and the tensor cores {c.share('tensor_pipe'):.0%}"
    if key == "issue_slots" and _CROWDED <= c.share(key) < SATURATED and c.stalled("not_selected") >= _PASSED_OVER:
        because += f"; warps spend {c.stalled('not_selected'):.0%} of their time ready, while another issues"
        return _busy(SATURATED, finding("arithmetic", because, key))  # more warps would only lengthen that queue
    return _busy(c.share(key), finding("arithmetic", because, key))


def amplified_reads(c: Counters) -> Evidence | None:
    """Without sector counts, traffic is the only hint of a stride, and re-reading looks the same."""
    if "load_bytes_per_sector" in c or not c["l2_to_l1_traffic"] > 3 * c["dram_read"] > 0 or c.memory < SATURATED:
        return None
    because = (
        f"possibly: L2 delivers {c['l2_to_l1_traffic'] / c['dram_read']:.1f} times the bytes read from DRAM, "
        "which strided loads would cause, but so would re-reading"
    )
    return Evidence(Rank.MINOR, 1.0, finding("uncoalesced", because, "l2_to_l1_traffic"))


RULES = (dram, caches, pipes, amplified_reads)
