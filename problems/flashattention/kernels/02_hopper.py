"""Attention on Hopper's own machinery: TMA loads, wgmma products, and warpgroups with one job each.

Layout: one block stays on each multiprocessor and takes tile after tile of 128 queries. One thread feeds a ring of
keys and values by TMA; two neighbouring blocks share a head, so each fetches half of a stage and multicasts it. Two
warpgroups keep 64 queries each in registers and use the tensor cores in turn. A turn is the scores of the next 128 keys
and the product of the last weights with their values, and it runs on across the end of a tile. A porter warp
for each warpgroup brings its next queries and stores its last results, by TMA, so a change of tile costs little more
than any other turn.

The softmax does not look for the maximum. Any offset gives the same result as long as the weights fit in float16, so
it keeps the first block's maximum, and checks the sums that it needs anyway. Only when one is too large does the warp
find the true maximum, rescale, and redo that block from the scores, which it still has.

Limit attacked: idle tensor cores, and then power. One warpgroup's exponentials hide behind the other's products. The
chip then slows its clock to stay within its power, so what is left is to do less: half the reads of L2, no reads of q
from shared memory, and no maximum or rescaling in the usual step.
"""

import math
from pathlib import Path
from typing import Any

import torch
from warplog_cuda import build

DIM = 128
KEYS = 128  # in a stage
STAGES = 3  # two do not cover the wait for DRAM, which short sequences meet at every stage
CONSUMERS = 2  # warpgroups, of 64 queries each
ALWAYS_PAIR_FROM = 2048  # in a shorter sequence, a block without queries costs more than sharing loads saves

SOURCE = Path(__file__).with_suffix(".cu").read_text()
alone, paired = (
    build(
        SOURCE,
        DIM=DIM,
        KEYS=KEYS,
        STAGES=STAGES,
        CONSUMERS=CONSUMERS,
        CLUSTER=cluster,  # blocks that share their loads
        SCALE=f"{math.log2(math.e) / math.sqrt(DIM)}f",  # the hardware's exponential is to base 2
    )
    for cluster in (1, 2)
)


def custom_kernel(data: Any) -> torch.Tensor:
    q, k, v = data
    batch, heads, seq, _ = q.shape
    out = torch.empty_like(q)
    odd_tiles = math.ceil(seq / (64 * CONSUMERS)) % 2
    lib = alone if odd_tiles and seq < ALWAYS_PAIR_FROM else paired
    lib.attention(q, k, v, out, batch * heads, seq)
    return out
