"""The reference's gradients for a kernel that has none, and safe upstream gradients for one that has its own."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .trees import is_captured, laid_out, span_of, tensors_of, with_tensors

Autocast = tuple[str, str] | None  # the device's type and the dtype's name
_SAME = 0.02  # atomic additions in 16 bits may differ by a part of this


def autocast_of(device_type: str) -> Autocast:
    if device_type not in ("cpu", "cuda") or not torch.is_autocast_enabled(device_type):
        return None
    return device_type, str(torch.get_autocast_dtype(device_type)).removeprefix("torch.")


def under_autocast(autocast: Autocast) -> contextlib.AbstractContextManager[Any]:
    if autocast:
        return torch.autocast(autocast[0], getattr(torch, autocast[1]), cache_enabled=False)
    return torch._C._DisableAutocast()


def is_transformed() -> bool:
    """Whether torch.func, forward-mode AD or torch.jit.trace is at work."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )


def reference_gradients(
    reference: Callable[[list[torch.Tensor]], Any],
    tensors: Sequence[torch.Tensor],
    needs: Sequence[bool],
    upstream: Sequence[torch.Tensor | None],
) -> list[torch.Tensor | None]:
    """Run the reference on `tensors`, and then its backward pass."""
    is_nested = torch.is_grad_enabled()  # a second derivative will follow
    with torch.enable_grad():
        inputs = [
            tensor.view_as(tensor) if need and is_nested else tensor.detach().requires_grad_(need)
            for tensor, need in zip(tensors, needs, strict=True)
        ]
        pairs = zip(tensors_of(reference(inputs), by_name=True), upstream, strict=True)
    used = [(output, gradient) for output, gradient in pairs if output.requires_grad and gradient is not None]
    if not used:
        return [None] * len(inputs)
    outputs, gradients = zip(*used, strict=True)
    wanted = [tensor for tensor, need in zip(inputs, needs, strict=True) if need]
    found = iter(torch.autograd.grad(outputs, wanted, gradients, allow_unused=True, create_graph=is_nested))
    return [next(found) if need else None for need in needs]


class ReferenceBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Any, reference: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.reference = reference
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in kernel())  # a view could not be changed in place later

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, None, *reference_gradients(ctx.reference, ctx.saved_tensors, ctx.needs_input_grad[2:], upstream)


def with_reference_gradients(
    kernel: Callable[[], Any], reference: Callable[[Any], Any], data: Any, tensors: list[torch.Tensor]
) -> Any:
    results = []
    outline = with_tensors(data, iter([torch.empty(0)] * len(tensors)))  # the graph holds tensors only as saved ones
    autocast = autocast_of(tensors[0].device.type)

    def forward() -> list[torch.Tensor]:
        results.append(kernel())
        return tensors_of(results[0], by_name=True)

    def again(inputs: list[torch.Tensor]) -> Any:
        with under_autocast(autocast):
            return reference(with_tensors(outline, iter(inputs)))

    outputs = ReferenceBackward.apply(forward, again, *tensors)
    return with_tensors(results[0], iter(outputs), by_name=True)


def backward_repeats(forward: Callable[[Any], Any], outline: Any, needs: Sequence[bool], device: torch.device) -> bool:
    """Whether two backward passes through one call agree, on random tensors like those in `outline`."""
    random = torch.Generator(device).manual_seed(0)

    def drawn(like: torch.Tensor) -> torch.Tensor:
        memory = torch.zeros(span_of(like), dtype=torch.float32, device=device)
        memory = memory.uniform_(0.1, 0.9, generator=random).to(like.dtype)  # integers are zeros
        return memory.as_strided(like.shape, like.stride())

    tensors = [drawn(each).detach().requires_grad_(need) for each, need in zip(tensors_of(outline), needs, strict=True)]
    with torch.enable_grad(), under_autocast(None):
        outputs = [each for each in tensors_of(forward(with_tensors(outline, iter(tensors)))) if each.requires_grad]
    upstream, wanted = [drawn(each.contiguous()) for each in outputs], [each for each in tensors if each.requires_grad]

    def gradients() -> list[torch.Tensor]:
        given = [each.clone() for each in upstream]
        found = torch.autograd.grad(outputs, wanted, given, retain_graph=True, materialize_grads=True)
        return [each.to(torch.promote_types(each.dtype, torch.float32)).nan_to_num() for each in found]

    return all((a - b).norm() <= _SAME * a.norm() for a, b in zip(gradients(), gradients(), strict=True))


class UpstreamGuard:
    """A hook before the kernel's own backward pass, which the judge gave contiguous gradients and let overwrite them.

    Autograd's may be expanded, as that of `.sum()` is, or shared, as that of `a + b` is. So the kernel gets a copy
    of each until a backward pass has shown that it leaves that one as it is. If the judge saw it overwrite one, it
    always gets copies: a pass may show nothing, as when it multiplies by a weight that starts at 1.

    A kernel may also use up what its forward pass saved, which autograd cannot see. `repeats` says that it does not.
    """

    def __init__(self, repeats: Callable[[], bool], always_copies: bool) -> None:
        self._repeats, self._always_copies = repeats, always_copies
        self._overwrites: dict[int, bool] = {}  # by position, for those that have been watched
        self._watched_pass = -1

    def __call__(self, upstream: tuple[torch.Tensor | None, ...]) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("this kernel's backward pass was not checked for second derivatives (create_graph=True)")
        node: Any = torch._C._current_autograd_node()
        if node is not None:
            if self in node.metadata and not self._repeats():
                raise RuntimeError(
                    "this kernel's backward pass overwrites what its forward pass saved, so it cannot run again "
                    "(retain_graph=True). Add the losses up and call backward once, or run the forward pass again"
                )
            node.metadata[self] = True
        handed, unknown = list(upstream), {}
        for at, gradient in enumerate(upstream):
            if gradient is not None and self._overwrites.get(at) is False:
                handed[at] = laid_out(gradient)
            elif gradient is not None:
                handed[at] = copy = gradient.clone(memory_format=torch.contiguous_format)
                if at not in self._overwrites and not self._always_copies:
                    unknown[at] = gradient, copy
        if (
            unknown
            and not is_captured(tensors_of(upstream))
            and self._watched_pass != torch._C._current_graph_task_id()
        ):
            self._watched_pass = torch._C._current_graph_task_id()
            torch.autograd.Variable._execution_engine.queue_callback(lambda: self._compare(unknown))
        return tuple(handed)

    def _compare(self, watched: dict[int, tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Zeros show nothing. Beside other values they count as overwritten, or every later pass would wait to look."""
        given = [gradient for gradient, _ in watched.values()]
        if any(each.any() for each in given) and not any(each.isnan().any() for each in given):
            self._overwrites |= {at: not (old.any() and old.equal(new)) for at, (old, new) in watched.items()}
