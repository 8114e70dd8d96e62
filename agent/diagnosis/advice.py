"""For each limit: its name in a sentence, the counter that usually shows it, and what usually helps."""

from agent.diagnosis.types import Diagnosis, Finding, Limit

_TABLE: dict[Limit, tuple[str, str | None, str]] = {
    "dram_bandwidth": (
        "DRAM bandwidth",
        "dram_throughput",
        "Move fewer bytes: fuse passes, keep intermediates on the chip, and order blocks so that re-reads hit L2.",
    ),
    "cache_bandwidth": (
        "cache bandwidth",
        "l2_to_l1_traffic",
        "Reuse data nearer the arithmetic: larger tiles, several outputs a thread in registers, 16-byte accesses.",
    ),
    "tensor_cores": (
        "the tensor cores",
        "tensor_pipe",
        "Issue fewer products, or close the gaps: overlap loads and epilogue with them, and even out the last wave.",
    ),
    "arithmetic": (
        "arithmetic outside the tensor cores",
        "issue_slots",
        "Move matrix products to the tensor cores; hoist index arithmetic, share subexpressions, avoid float64.",
    ),
    "uncoalesced": (
        "uncoalesced global accesses",
        "load_bytes_per_sector",
        "Have adjacent lanes touch adjacent addresses: swap the thread mapping, or stage the tile in shared memory.",
    ),
    "bank_conflicts": (
        "shared-memory bank conflicts",
        "bank_conflicts",
        "Pad or swizzle the shared array so that the lanes of a warp fall in different banks.",
    ),
    "atomics": (
        "atomics",
        "global_atomics",
        "Combine first in registers, then in the warp, then in a private shared copy; spread lanes over addresses.",
    ),
    "local_memory": (
        "local memory (spills or indexed arrays)",
        "local_traffic",
        "Keep fewer values live (smaller tiles, more warps), and index thread-private arrays only by constants.",
    ),
    "small_grid": (
        "a grid that does not fill the GPU",
        "grid_blocks",
        "Make more, evenly loaded blocks: smaller tiles, or split the long axis across blocks and combine after.",
    ),
    "occupancy": (
        "low occupancy",
        "occupancy",
        "Use less of what limits it, or give each warp more independent work: unrolled or asynchronous loads.",
    ),
    "latency": (
        "latency",
        "stall_long_scoreboard",
        "Keep more in flight: issue several wide, independent loads before using any, prefetch, break serial chains.",
    ),
    "barriers": (
        "barriers",
        "stall_barrier",
        "Balance the work between barriers and have fewer: double buffers, warp shuffles, smaller blocks.",
    ),
    "divergence": (
        "divergence within warps",
        "active_lanes",
        "Give all lanes of a warp the same path and trip count: group like work, or branch by warp.",
    ),
    "launch_overhead": (
        "launch overhead",
        "launches",
        "Launch less: fuse kernels, drop fills and copies, and never wait for the device inside the call.",
    ),
    "unknown": (
        "something unknown",
        None,
        "Profile with Nsight Compute (`--set full`), or time variants that each leave out one stage.",
    ),
}

_DIRECTIONS: dict[str, tuple[Limit, ...]] = {  # in which a reply attacks each limit
    "memory traffic": ("dram_bandwidth", "cache_bandwidth", "uncoalesced", "local_memory"),
    "latency": ("latency", "barriers", "launch_overhead"),
    "parallelism": ("small_grid", "occupancy", "divergence"),
    "arithmetic": ("arithmetic", "tensor_cores"),
    "contention": ("atomics", "bank_conflicts"),
}

PHRASES = {limit: row[0] for limit, row in _TABLE.items()}
COUNTERS = {limit: row[1] for limit, row in _TABLE.items()}


def finding(limit: Limit, because: str, counter: str | None = None, helps: str | None = None) -> Finding:
    """A finding with the limit's usual counter and remedy, unless it has better ones."""
    return Finding(limit=limit, because=because, counter=counter or COUNTERS[limit], helps=helps or _TABLE[limit][2])


def directions(diagnosis: Diagnosis | None) -> list[str]:
    """All five, beginning with those that the diagnosis points to."""
    limits = [found.limit for kernel in diagnosis.kernels for found in kernel.findings] if diagnosis else []
    shown = (name for limit in limits for name, attacked in _DIRECTIONS.items() if limit in attacked)
    return list(dict.fromkeys([*shown, *_DIRECTIONS]))
