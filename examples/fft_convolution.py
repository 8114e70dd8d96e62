"""A causal convolution whose filter is as long as its signal, by FFT, as in S4 and Hyena.

A kernel may assume that every tensor is contiguous float32, and that `length` is 256, 512, 1,024 or 2,048.
"""

import torch
from torch import Tensor


def fft_convolution(x: Tensor, weight: Tensor) -> Tensor:
    length = x.shape[-1]
    product = torch.fft.rfft(x, n=2 * length) * torch.fft.rfft(weight, n=2 * length)
    return torch.fft.irfft(product, n=2 * length)[..., :length].contiguous()


reference = fft_convolution


def generate_input(batch: int, channels: int, length: int) -> tuple[Tensor, ...]:
    if length not in (256, 512, 1024, 2048):
        raise ValueError(f"length is {length}, and not a power of two from 256 to 2,048")
    return torch.randn(batch, channels, length), torch.randn(channels, length) / length**0.5


SHAPES = [{"batch": 16, "channels": 768, "length": 2048}]
TEST_SHAPES = [{"batch": 3, "channels": 5, "length": 256}, {"batch": 1, "channels": 12, "length": 1024}]
