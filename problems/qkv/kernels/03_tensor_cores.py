"""The packed projection with three float16 products by wgmma for many tokens, and one trip to memory for a few.

Up to 200 rows of X take `few_rows`. More take `split_rows` and then `many_rows`. Both paths need sm_90, and both write
a float32 value as high + low, so that x w is close to xh wh + xh wl + xl wh. Both choose a block's share of the
outputs by the number of rows, so that one wave of blocks fills the GPU.

Layout for many rows: `split_rows` scales each row of X and W by a power of two, into float16's range, and splits it.
In `many_rows` a block owns from 64 x 32 to 128 x 96 outputs and walks along k. One thread loads by TMA, and a
warpgroup multiplies each 64 rows. The two blocks of a cluster have the same rows of X, so each fetches one part of
them for both.

Layout for a few rows: a block owns 12, 24 or 48 columns of 9 to 25 rows. Eight worker warps take 64 of k each, load it
straight into registers, split it into TF32 parts for `mma`, and meet in shared memory. With 12 columns a ninth warp,
the scout, starts prefetches into L2 and then runs the workers' code with its loads and its store switched off. It never
waits for data, so it can fetch the instructions while the workers wait for theirs.

Limit attacked: arithmetic and L2 traffic, at many rows. The previous kernel splits an operand again in every warp that
uses it, and TF32 products run at half the rate of float16 ones. A few rows are still bound by latency.

A model wrote this kernel in step 2 of the recorded session logs/h100-qkv, but for the sizes of block at 35 to 1,024
rows.
"""

from pathlib import Path
from typing import Any

import torch
from warplog_cuda import build

FEW_LIMIT = 200  # the most rows that take few_rows

SOURCE = Path(__file__).with_suffix(".cu").read_text()
lib = build(SOURCE)


def custom_kernel(data: Any) -> torch.Tensor:
    X, W = data
    rows = X.shape[0]
    out = X.new_empty((rows, 768))
    if rows <= FEW_LIMIT:
        lib.qkv_few(X, W, out, rows)
    else:
        parts = X.new_empty((rows + 768, 512))  # two float16 parts take the room of one float32
        units = X.new_empty((rows + 768,))
        lib.qkv_many(X, W, out, parts, units, rows)
    return out
