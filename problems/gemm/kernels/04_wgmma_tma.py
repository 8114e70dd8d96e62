"""The product with Hopper's own machinery: wgmma fed by TMA, in a persistent kernel whose warps have one job each.

Layout: one block on each SM walks over tiles of C. One thread keeps a ring of slices of k full, by TMA. One to three
warpgroups multiply, each 64 columns of the tile. The two blocks of a cluster take tiles that lie side by side, or one
above the other, and each fetches half of their common slice of A, or of B, for both. TMA reads zeros and drops writes
beyond a matrix's edges, so ragged sizes need no code.

Limit attacked: tensor cores that idle between tiles, while the pipeline fills and the result is stored. The loader runs
ahead into the next tile. A finished tile is only rounded, into spare registers, and goes out in parts while the next
tile's first products run. Whole SMs also idle when the last wave of tiles is short. So wgmma computes the transposed
product, which lets a tile's height be any multiple of 8, and the host launches the tile that it estimates is fastest.
"""

from pathlib import Path
from typing import Any

import torch
from warplog_cuda import build

BAND = 2048  # about this many rows of C run together, and share A and B in L2
LOAD_COST = 7  # nanoseconds for each KiB that a tile loads beyond the best tile's rate: more favours large tiles

SOURCE = Path(__file__).with_suffix(".cu").read_text()
library = build(SOURCE, BAND=BAND, LOAD_COST=LOAD_COST)
PROCESSORS = torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count


def custom_kernel(data: Any) -> torch.Tensor:
    A, B = data
    (m, k), n = A.shape, B.shape[1]
    C = A.new_empty(m, n)
    library.gemm(A, B, C, m, n, k, PROCESSORS)
    return C
