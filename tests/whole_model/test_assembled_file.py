"""What `apply` does to a model."""

import copy
import pickle
import types

import pytest
import torch
from torch.testing import assert_close

from benchmarks.architectures import ARCHITECTURES
from sandbox.runner.model_step import tensors_at
from tests.whole_model.helpers import OWN, both_models, extracted

TRAINING = """
def run(model, ids, gate):
    loss = model(ids, gate)["logits"].square().mean()
    loss.backward()
    return loss
"""


class Negated(torch.nn.Linear):
    def forward(self, x):
        return -super().forward(x)


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    return extracted(tmp_path_factory.mktemp("own"), OWN)


@pytest.fixture
def strict(monkeypatch):
    monkeypatch.setenv("WARPLOG_STRICT", "1")


def test_it_swaps_and_leaves_the_state_dict_and_can_be_undone(own, strict):
    original, model, fast = both_models(own)
    inputs = own.file.inputs({"batch": 4, "tokens": 24}, 1)
    assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert model.head.weight is model.embedding.weight
    assert_close(own.file.step(inputs, copy.deepcopy(fast.apply(model))), own.file.step(inputs))
    assert fast.CALLS["block"] == 3
    with torch.no_grad():
        assert type(model.blocks[0](torch.randn(3, 7, 64), gate=torch.rand(3, 1, 1))).__name__ == "Hidden"
    assert pickle.dumps(model.blocks[0].up)
    assert not any("forward" in vars(module) for module in fast.remove(model).modules())
    assert "import warplog" not in (own.folder / "fast.py").read_text()


@pytest.mark.parametrize(
    "change",
    [
        lambda model, inputs: inputs.update(gate=2.0),
        lambda model, inputs: inputs.update(ids=inputs["ids"][:, :2]),
        lambda model, inputs: setattr(model.blocks[1], "scale", 3.0),
        lambda model, inputs: setattr(model.blocks[1], "scale", torch.ones(64)),
        lambda model, inputs: setattr(model.blocks[1], "scale", torch.nn.Parameter(torch.tensor(0.5))),
        lambda model, inputs: setattr(model.blocks[1], "up", torch.nn.Sequential(model.blocks[1].up, torch.nn.Tanh())),
        lambda model, inputs: model.blocks[1].up.register_forward_hook(lambda module, given, output: -output),
        lambda model, inputs: model.blocks[1].up.register_full_backward_hook(lambda module, *gradients: None),
        lambda model, inputs: setattr(model.blocks[1].norm, "forward", torch.tanh),
    ],
)
def test_an_unchecked_call_runs_the_modules_own_forward(own, change):
    _, model, fast = both_models(own)
    inputs = own.file.inputs({"batch": 4, "tokens": 24}, 1)
    change(model, inputs)
    with pytest.warns(UserWarning, match="runs its own forward"):
        got = own.file.step(inputs, model)
    assert_close(got, own.file.step(inputs, fast.remove(model)), rtol=0, atol=0)


def test_a_size_out_of_range_is_named_in_words(own):
    with pytest.warns(UserWarning, match=r"`batch` is 99, and was checked from \d+ to \d+"):
        own.file.step(own.file.inputs({"batch": 99, "tokens": 24}, 1), both_models(own)[1])


def test_a_patched_forward_is_kept_also_by_a_copy_and_a_pickle_can_be_applied_again(own):
    original, model, fast = both_models(own)
    inputs = own.file.inputs({"batch": 4, "tokens": 24}, 1)
    with own.file.program.running("pickling"):
        model = fast.apply(pickle.loads(pickle.dumps(model)))
    assert_close(own.file.step(inputs, model), own.file.step(inputs))
    assert fast.CALLS["block"] == 3

    patched = copy.deepcopy(original)
    doubling = lambda self, x, gate: type(self).forward(self, 2 * x, gate=gate)  # noqa: E731
    patched.blocks[0].forward = types.MethodType(doubling, patched.blocks[0])
    expected, twin = own.file.step(inputs, patched), copy.deepcopy(fast.apply(patched))
    patched.blocks[0].up.weight.data.zero_()
    with pytest.warns(UserWarning, match="runs its own forward"):
        assert_close(own.file.step(inputs, twin), expected)
    assert_close(own.file.step(inputs, fast.remove(twin)), expected)


def test_a_part_of_one_size_falls_back_and_only_the_kernels_calls_are_counted(tmp_path):
    part = extracted(tmp_path, OWN + "TEST_SHAPES = TEST_SHAPES[:1]")
    original, model, fast = both_models(part)
    other, same = (part.file.inputs({"batch": 4, "tokens": tokens}, 1) for tokens in (5, 24))
    with pytest.warns(UserWarning, match="runs its own forward"):
        assert_close(part.file.step(other, model), part.file.step(other, original))
    fast._WARNED.clear()
    fast.OPERATORS["block"].OPERATOR.record["architecture"] = "sm_90"
    with pytest.warns(UserWarning, match="checked on sm_90"):
        part.file.step(same, model)
    assert fast.CALLS["block"] == 0


def test_it_finds_a_wrapped_model_and_refuses_another(own):
    original, _, fast = both_models(own)
    assert "forward" in vars(fast.apply(torch.nn.Sequential(copy.deepcopy(original)))[0].blocks[2])
    with pytest.raises(ValueError, match="assembled for another model"):
        fast.apply(torch.nn.Conv1d(1, 1, 1))


def operators_compiled(part, model, inputs, **options):
    graphs = []
    torch.compiler.reset()
    with torch.no_grad(), part.file.program.running("compiling"):
        result = torch.compile(
            model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, **options
        )(**inputs)
    return result, [str(node.target) for node in graphs[0].graph.nodes if "warplog" in str(node.target)]


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles_as_one_graph(own, strict, dynamic):
    _, model, _ = both_models(own)
    inputs = own.file.inputs({"batch": 4, "tokens": 24}, 1)
    result, operators = operators_compiled(own, model, inputs, dynamic=dynamic)
    assert_close(result, own.file.step(inputs))
    assert sum("block" in name for name in operators) == 3


@pytest.mark.parametrize(
    "change",
    [
        lambda block: setattr(block, "scale", 3.0),
        lambda block: setattr(block, "scale", torch.tensor(0.5)),
        lambda block: setattr(block.norm, "eps", 0.5),
        lambda block: setattr(block, "up", Negated(64, 256)),
    ],
)
def test_a_compiled_model_sees_a_later_change(own, change):
    _, model, fast = both_models(own)
    inputs = own.file.inputs({"batch": 4, "tokens": 24}, 1)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with torch.no_grad(), own.file.program.running("compiling"):
        compiled(**inputs)
        change(model.blocks[1])
        with pytest.warns(UserWarning, match="runs its own forward"):
            got = compiled(**inputs)
    assert_close(got, own.file.step(inputs, fast.remove(model)))


def test_a_training_step_keeps_its_gradients(tmp_path, strict):
    part = extracted(tmp_path, OWN + TRAINING)
    assert part.found.training and '"x", "norm_weight"' in part.files["block"].partition("GRADIENTS")[2]
    original, model, fast = both_models(part)
    for each in (original, model):
        part.file.step(part.file.inputs({"batch": 4, "tokens": 24}, 1), each)
    assert_close([weight.grad for weight in model.parameters()], [weight.grad for weight in original.parameters()])
    assert fast.CALLS["block"] == 3


def test_a_static_cache_is_written_in_place_and_generate_uses_the_kernel(tmp_path):
    pytest.importorskip("transformers")
    part = extracted(tmp_path, ARCHITECTURES["llama_decoding"])
    outputs = part.files["llama_decoder_layer"].partition("OUTPUTS")[2].splitlines()[0]
    assert "past_key_values_keys" in outputs or "cache_keys" in outputs  # as the release names that argument
    original, model, fast = both_models(part)
    ids = torch.randint(512, (3, 60))
    options = {"max_new_tokens": 5, "do_sample": False, "cache_implementation": "static", "min_new_tokens": 5}
    with pytest.warns(UserWarning, match="runs its own forward") as caught:  # on the prompt
        assert torch.equal(model.generate(ids, **options), original.generate(ids, **options))
    assert fast.CALLS["llama_decoder_layer"] == 4 * 3
    assert not any("llama_decoder_layer runs the reference" in str(each.message) for each in caught)
    assert torch.equal(model.generate(ids, max_new_tokens=3), original.generate(ids, max_new_tokens=3))


def test_a_mask_that_only_tracing_adds_is_ignored_and_a_real_one_is_not(tmp_path):
    text = OWN.replace("*, gate=None", "*, gate=None, mask=None").replace(
        "        return Hidden(", "        x = x if mask is None else x * mask\n        return Hidden("
    )
    text = text.replace("gate=gate)", "gate=gate, mask=mask)").replace(
        "ids, gate):",
        "ids, gate, mask=None):\n        "
        "mask = torch.ones(1) if mask is None and torch.compiler.is_compiling() else mask",
    )
    part = extracted(tmp_path, text)
    original, model, _ = both_models(part)
    inputs = part.file.inputs({"batch": 4, "tokens": 24}, 1)
    assert sum("block" in name for name in operators_compiled(part, model, inputs)[1]) == 3
    inputs["mask"] = torch.zeros(1)
    with pytest.warns(UserWarning, match="block runs its own forward"):
        assert_close(operators_compiled(part, model, inputs)[0], part.file.step(inputs, original))


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_keeps_its_outputs_also_compiled(tmp_path, strict, name):
    pytest.importorskip("transformers")
    part = extracted(tmp_path, ARCHITECTURES[name])
    _, model, fast = both_models(part)
    inputs = part.file.inputs(part.found.shape, 1)
    expected = tensors_at(part.file.step(copy.deepcopy(inputs)))
    assert_close(tensors_at(part.file.step(copy.deepcopy(inputs), model)), expected)
    assert part.found.covered > 0.7 and len(fast.CALLS) == len(part.found.problems)
    torch.compiler.reset()
    model.compile(backend="aot_eager", fullgraph=True)
    assert_close(tensors_at(part.file.step(inputs, model)), expected)


@pytest.mark.parametrize("blocks_get", ["bfloat16", "autocast"])
def test_a_model_in_16_bits(tmp_path, strict, blocks_get):
    cast = "\ndef run(model, ids, gate):\n    with torch.autocast('cpu'):\n        return model(ids, gate)\n"
    narrow = OWN.replace("Net().eval()", "Net().eval().bfloat16()").replace("1, 1)}", "1, 1).bfloat16()}")
    part = extracted(tmp_path, OWN + cast if blocks_get == "autocast" else narrow)
    _, model, fast = both_models(part)
    inputs = part.file.inputs({"batch": 4, "tokens": 24}, 1)
    assert_close(part.file.step(inputs, model), part.file.step(inputs), rtol=0, atol=0)
    assert fast.CALLS["block"] == 3
