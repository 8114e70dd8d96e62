"""Linear, a part of a model, with one call in each step.

The function lists the PyTorch calls that the module made in a real step. Its weights are arguments, which are drawn at
the scale of the real ones. The kernel will run inside the model, so it must not wait for the GPU, as `.item()` does.

It is kept only if the whole model gets faster than under torch.compile. So where a library's product or attention is at
its floor already, call it, and fuse the work around it.
"""

import torch
import torch.nn.functional as F


def linear(input, weight):
    linear = F.linear(input, weight, None)
    return linear


reference = linear


def generate_input():
    return (
        torch.randn((1, 1, 2048), dtype=torch.bfloat16) * 1.0,  # input
        torch.randn((128256, 2048), dtype=torch.bfloat16) * 0.02,  # weight
    )


CONSTANTS = ["weight"]
SHAPES = [{}]
