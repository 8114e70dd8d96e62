"""The histogram in plain PyTorch: one bincount for each channel."""

from typing import Any

import torch


def custom_kernel(data: Any) -> torch.Tensor:
    array, num_bins = data
    counts = torch.empty(array.shape[1], num_bins, dtype=torch.int32, device=array.device)
    for channel, values in enumerate(array.unbind(1)):
        counts[channel] = torch.bincount(values, minlength=num_bins)
    return counts
