"""Compare a small Llama's loss curves: as it is, with its loss in float32, with Liger, and with two exports.

    python benchmarks/training.py ADD_RMS_NORM.py LINEAR_CROSS_ENTROPY.py

Rounding sets any two curves apart by chance, so the training is repeated with several seeds.

The files are exports of the two problems in examples/. Each is also put through opcheck, `fullgraph=True` and the
capture of a CUDA graph, forward and backward. WARPLOG_STRICT is set, so a shape that was not checked is an error. It
needs transformers, and for Liger's curve a GPU and liger-kernel. It prints a JSON summary last.
"""

import argparse
import copy
import importlib
import importlib.util
import json
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

Function = Callable[..., Any]
_IGNORED = -100
_SAME = 1e-2  # the relative L2 distance within which two runs of a bfloat16 kernel agree, should it use atomics


def imported(path: Path, name: str) -> Any:
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None or not path.is_file():
        raise SystemExit(f"{path} is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def batches(given: argparse.Namespace, seed: int) -> list[torch.Tensor]:
    """Text from a fixed Markov chain, in which each token has four successors of unequal chance."""
    generator = torch.Generator().manual_seed(seed)
    successors = torch.randint(given.vocabulary, (given.vocabulary, 4), generator=generator)
    rows, chances = given.steps * given.batch, torch.tensor([0.7, 0.15, 0.1, 0.05])
    columns = [torch.randint(given.vocabulary, (rows,), generator=generator)]
    for _ in range(given.tokens // given.batch - 1):
        columns.append(successors[columns[-1], chances.multinomial(rows, replacement=True, generator=generator)])
    return list(torch.stack(columns, 1).to(given.device).split(given.batch))


def llama(given: argparse.Namespace, seed: int) -> Any:
    transformers = importlib.import_module("transformers")
    config = transformers.LlamaConfig(
        vocab_size=given.vocabulary,
        hidden_size=given.width,
        intermediate_size=3 * given.width,
        num_hidden_layers=given.layers,
        num_attention_heads=given.width // 64,
        rms_norm_eps=1e-6,
        use_cache=False,
        attn_implementation="sdpa",
    )
    torch.manual_seed(seed)
    return transformers.LlamaForCausalLM(config).to(given.device, torch.bfloat16)


def original_loss(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    return model(input_ids=tokens, labels=tokens).loss


def loss_with(add_rms_norm: Function, linear_cross_entropy: Function) -> Function:
    """The model's own layers, with each residual add fused with the norm after it, and the head with the loss."""

    def loss(model: Any, tokens: torch.Tensor) -> torch.Tensor:
        body = model.model
        embedded = body.embed_tokens(tokens)
        angles = body.rotary_emb(embedded, torch.arange(tokens.shape[1], device=tokens.device)[None])
        hidden, residual = body.layers[0].input_layernorm(embedded), embedded.flatten(0, 1)
        following = [*(layer.input_layernorm for layer in body.layers[1:]), body.norm]
        for layer, norm in zip(body.layers, following, strict=True):
            attended, _ = layer.self_attn(hidden.view_as(embedded), position_embeddings=angles, attention_mask=None)
            hidden, residual = add_rms_norm(
                attended.flatten(0, 1), residual, layer.post_attention_layernorm.weight, 1e-6
            )
            hidden, residual = add_rms_norm(layer.mlp(hidden), residual, norm.weight, 1e-6)
        target = torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=_IGNORED)
        return linear_cross_entropy(hidden, model.lm_head.weight, target.flatten())

    return loss


def float32_loss(x: torch.Tensor, weight: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """With neither the logits nor their gradient rounded: its distance shows what the original's rounding does."""
    return torch.nn.functional.cross_entropy(torch.nn.functional.linear(x.float(), weight.float()), target)


def loss_curve(model: Any, loss: Function, data: Sequence[torch.Tensor]) -> list[float]:
    optimizer, curve = torch.optim.AdamW(model.parameters(), lr=3e-4), []
    for tokens in data:
        value = loss(model, tokens)
        value.backward()
        if missing := [name for name, weight in model.named_parameters() if weight.grad is None]:
            raise SystemExit(f"no gradient for {', '.join(missing)}")
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # a spike in the loss would hide what rounding does
        optimizer.step()
        optimizer.zero_grad()
        curve.append(value.item())
    return curve


def curves(given: argparse.Namespace, norm: Any, head: Any) -> dict[str, Any]:
    plain = imported(Path(__file__).parents[1] / "examples" / "add_rms_norm.py", "plain_norm")
    losses = {"original": original_loss, "float32": loss_with(plain.add_rms_norm, float32_loss)}
    if given.device == "cuda" and importlib.util.find_spec("liger_kernel"):
        liger = importlib.import_module("liger_kernel.transformers.functional")
        losses["Liger"] = loss_with(liger.liger_fused_add_rms_norm, liger.liger_fused_linear_cross_entropy)
    else:
        print("Liger is left out: it needs a GPU and liger-kernel")
    losses["exports"] = loss_with(norm.add_rms_norm, head.linear_cross_entropy)
    runs: dict[str, list[list[float]]] = {name: [] for name in losses}
    for seed in range(given.seeds):
        model, data = llama(given, seed), batches(given, seed)
        for name, loss in losses.items():
            runs[name].append(loss_curve(copy.deepcopy(model), loss, data))
    found: dict[str, Any] = {}
    for name, run in runs.items():
        gaps = (torch.tensor(run) - torch.tensor(runs["original"])).abs()
        by_seed = gaps.mean(dim=1)
        found[name] = {"curve": run[0], "mean_distance": gaps.mean().item(), "largest_distance": gaps.max().item()}
        found[name]["mean_distance_by_seed"] = by_seed.tolist()
        print(
            f"{name:9} loss {run[0][0]:.4f} -> {run[0][-1]:.4f}; distance from the original's curve: "
            f"mean {gaps.mean():.5f} ({by_seed.min():.5f} to {by_seed.max():.5f} by seed), largest {gaps.max():.5f}",
            flush=True,
        )
    return found


def forward_and_backward(function: Function, data: Sequence[Any]) -> list[torch.Tensor]:
    outputs = tree_leaves(function(*data))
    wanted = [item for item in data if torch.is_tensor(item) and item.requires_grad]
    gradients = torch.autograd.grad(outputs, wanted, [output.detach().cos() for output in outputs])
    return [*(output.detach() for output in outputs), *gradients]


def assert_same(ours: Sequence[torch.Tensor], eager: Sequence[torch.Tensor]) -> None:
    for one, other in zip(ours, eager, strict=True):
        distance = (one.float() - other.float()).norm() / other.float().norm()
        if not distance < _SAME:
            raise AssertionError(f"a tensor of shape {list(one.shape)} is {distance:.3g} away from eager mode's")


def compiles(function: Function, draw: Function) -> None:
    data = draw()
    assert_same(
        forward_and_backward(torch.compile(function, fullgraph=True), data), forward_and_backward(function, data)
    )


def is_captured(function: Function, draw: Function) -> None:
    """Replayed on new values."""
    data, graph, stream = draw(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            forward_and_backward(function, data)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        replayed = forward_and_backward(function, data)
    fresh = draw()
    for kept, new in zip(data, fresh, strict=True):
        if torch.is_tensor(kept):
            kept.detach().copy_(new.detach())
    graph.replay()
    assert_same(replayed, forward_and_backward(function, fresh))


def operator_checks(export: Any, function: Function, draw: Function, device: str) -> dict[str, str]:
    checks: dict[str, Function] = {
        "opcheck": lambda: export.OPERATOR.opcheck(draw()),
        "fullgraph": lambda: compiles(function, draw),
        **({"graph capture": lambda: is_captured(function, draw)} if device == "cuda" else {}),
    }
    found = {}
    for name, check in checks.items():
        try:
            check()
            found[name] = "passed"
        except Exception:
            traceback.print_exc()
            found[name] = "failed"
        print(f"{function.__name__}: {name} {found[name]}", flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("add_rms_norm", type=Path)
    parser.add_argument("linear_cross_entropy", type=Path)
    sizes = {"steps": 50, "tokens": 2048, "batch": 8, "width": 512, "layers": 4, "vocabulary": 4096, "seeds": 8}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    given = parser.parse_args()
    os.environ["WARPLOG_STRICT"] = "1"
    norm, head = imported(given.add_rms_norm, "norm_export"), imported(given.linear_cross_entropy, "head_export")

    def drawn(*shape: int, scale: float = 1.0) -> torch.Tensor:
        return (torch.randn(shape, device=given.device, dtype=torch.bfloat16) * scale).requires_grad_()

    def norm_data() -> tuple[Any, ...]:
        return drawn(given.tokens, given.width), drawn(given.tokens, given.width), drawn(given.width), 1e-6

    def head_data() -> tuple[Any, ...]:
        target = torch.randint(given.vocabulary, (given.tokens,), device=given.device)
        target[1::7] = _IGNORED
        weight = drawn(given.vocabulary, given.width, scale=given.width**-0.5)
        return drawn(given.tokens, given.width), weight, target, _IGNORED

    training = curves(given, norm, head)
    checks = {
        "add_rms_norm": operator_checks(norm, norm.add_rms_norm, norm_data, given.device),
        "linear_cross_entropy": operator_checks(head, head.linear_cross_entropy, head_data, given.device),
    }
    device = torch.cuda.get_device_name() if given.device == "cuda" else "cpu"
    print(json.dumps({"device": device, "training": training, "checks": checks}))
    sys.exit(any("failed" in each.values() for each in checks.values()))


if __name__ == "__main__":
    main()
