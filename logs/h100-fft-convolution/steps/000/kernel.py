import torch


def custom_kernel(data):
    (x, weight) = data
    length = x.shape[-1]
    product = torch.fft.rfft(x, n=2 * length) * torch.fft.rfft(weight, n=2 * length)
    return torch.fft.irfft(product, n=2 * length)[..., :length].contiguous()
