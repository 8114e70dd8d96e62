import torch
import torch.nn.functional as F


def custom_kernel(data):
    (hidden, labels, head_weight) = data
    head = F.linear(hidden, head_weight, None).float().flatten(0, 1)
    flatten = labels.flatten()
    cross_entropy = F.cross_entropy(head, flatten, weight=None, size_average=None, ignore_index=-100, reduce=None, reduction='mean', label_smoothing=0.0)
    return cross_entropy
