"""HeadLoss, a part of a model, with one call in each step.

The function lists the PyTorch calls that the module made in a real step. Its weights are arguments, which are drawn at
the scale of the real ones. The kernel will run inside the model, so it must not wait for the GPU, as `.item()` does.

It is kept only if the whole model gets faster than under torch.compile. So where a library's product or attention is at
its floor already, call it, and fuse the work around it.
"""

import torch
import torch.nn.functional as F


def head_loss(hidden, labels, head_weight):
    head = F.linear(hidden, head_weight, None).float().flatten(0, 1)
    flatten = labels.flatten()
    cross_entropy = F.cross_entropy(head, flatten, weight=None, size_average=None, ignore_index=-100, reduce=None, reduction='mean', label_smoothing=0.0)
    return cross_entropy


reference = head_loss


def generate_input(batch, tokens):
    return (
        torch.randn((batch, tokens, 2048), dtype=torch.bfloat16) * 1.0,  # hidden
        torch.randint(128256, (batch, tokens)).masked_fill(torch.rand((batch, tokens)) < 0.02, -100),  # labels
        torch.randn((128256, 2048), dtype=torch.bfloat16) * 0.02,  # head_weight
    )


GRADIENTS = ["hidden", "head_weight"]
AS_DRAWN = ["labels"]
SHAPES = [{"batch": 4, "tokens": 2048}]
TEST_SHAPES = [{"batch": 2, "tokens": 128}, {"batch": 3, "tokens": 256}]

# For reading only: the source of the modules that made these calls.
#
# class HeadLoss:
#     def forward(self, hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
#         return F.cross_entropy(self.head(hidden).float().flatten(0, 1), labels.flatten(), ignore_index=NO_LABEL)
