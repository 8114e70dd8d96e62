"""Where a problem's trace is not the module, an assembled file runs the module."""

import copy
import functools
import itertools
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from agent.export.runtime.record import CheckedCalls
from tests.whole_model.helpers import OWN, both_models, extracted

HEAD = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n"
PADDED = """
SHAPES = [{"size": 96}]
TEST_SHAPES = [{"size": 32}, {"size": 48}, {"size": 96}]

class Down(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 32, 3, stride=2)

    def forward(self, x):
        size = x.shape[-1]
        return self.conv(F.pad(x, (PADDING, 0) * 2)).mean((2, 3))

def load_model():
    return Down().eval()

def generate_input(size):
    return torch.randn(2, 8, size, size)
"""
SET_UP = """
SHAPES = [{"batch": 64}]
TEST_SHAPES = [{"batch": 16}, {"batch": 33}]

class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, upstream: -upstream)

class Config:
    def __init__(self):
        self.factor, self.path = 2.0, "unread"

class Block(nn.Module):
    reverse = Reverse

    def __init__(self):
        super().__init__()
        self.up, self.config, self._shift, self.powers = nn.Linear(64, 256), Config(), 1.0, [1, 2]
        self.act, self.last = F.relu, lambda x: x.sin()

    def forward(self, x):
        y = self.act(self.up(self.reverse.apply(x))) * self.config.factor
        y = y * getattr(self.config, "more", 1) + self._shift
        return self.last(sum(y**power for power in self.powers))

def load_model():
    return Block().eval()

def generate_input(batch):
    return torch.randn(batch, 64)
"""
ODD_SETTINGS = """
import dataclasses, logging
import numpy as np

SHAPES = TEST_SHAPES = [{"batch": 16}]

@dataclasses.dataclass(slots=True)
class Config:
    factor: float = 2.0

class Block(nn.Module):
    act = staticmethod(F.relu)

    def __init__(self):
        super().__init__()
        self.up, self.config, self.log = nn.Linear(64, 256), Config(), logging.getLogger("block")
        self.scale, self.taps, self.keep = 1 / np.sqrt(64), np.array([1.0, 2.0]), slice(0, 128)

    def mix(self, y):
        return y.tanh()

    def forward(self, x):
        torch.compiler.is_compiling() or self.log.debug("a call")
        return self.mix(self.act(self.up(x)) * self.scale * self.config.factor)[:, self.keep] * self.taps[1]

def load_model():
    return Block().eval()

def generate_input(batch):
    return torch.randn(batch, 64)
"""
MISTRAL = """
import transformers

SHAPES = TEST_SHAPES = [{"tokens": 16}, {"tokens": 37}]

def load_model():
    config = transformers.MistralConfig(
        vocab_size=300, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2,
    )
    return transformers.MistralForCausalLM(config).eval()

def generate_input(tokens):
    return {"input_ids": torch.randint(300, (2, tokens)), "use_cache": False}
"""
ENCODER = """
SHAPES = TEST_SHAPES = [{"tokens": 16}, {"tokens": 37}]

def load_model():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2).eval()

def generate_input(tokens):
    return torch.randn(2, tokens, 64)
"""
MODES = pytest.mark.parametrize("mode", ["eager", "static", "dynamic"])


def run_as(mode, model, graphs=None):
    torch.compiler.reset()
    found = [] if graphs is None else graphs
    options = {"backend": lambda graph, _: found.append(graph) or graph, "fullgraph": True}
    return model if mode == "eager" else torch.compile(model, dynamic=mode == "dynamic", **options)


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def set_up(tmp_path_factory):
    return extracted(tmp_path_factory.mktemp("set_up"), HEAD + SET_UP)


@MODES
@pytest.mark.parametrize(
    ("padding", "size", "reason"),
    [
        ("1", 41, "checked"),  # the record refuses it
        ("2 if size % 2 else 1", 41, "other code"),
        ("2 if size == 64 else 1", 64, "other code"),  # the record allows these
        ("1 + (size - 32) * (size - 48) * (96 - size) // 4096", 64, "other code"),
    ],
)
def test_a_size_between_those_checked_never_runs_the_trace(tmp_path, mode, padding, size, reason):
    part = extracted(tmp_path, HEAD + PADDED.replace("PADDING", padding))
    original, model, _ = both_models(part)
    x, reason = torch.randn(2, 8, size, size), reason if mode == "eager" else ""
    with part.file.program.running("the step"), pytest.warns(UserWarning, match=f"its own forward.*{reason}"):
        assert_close(run_as(mode, model)(x), original(x), rtol=0, atol=0)


def test_sizes_between_those_checked_run_the_kernel_in_one_dynamic_graph(tmp_path, monkeypatch):
    text = OWN.replace("self.down(inner)", "self.down(nn.functional.dropout(inner, training=False))")
    part = extracted(tmp_path, text + 'TEST_SHAPES += [{"batch": 1, "tokens": 10}]')
    original, model, fast = both_models(part)
    monkeypatch.setenv("WARPLOG_STRICT", "1")
    compiled = run_as("dynamic", model, graphs := [])
    with part.file.program.running("the step"):
        for tokens in range(7, 25):
            inputs = part.file.inputs({"batch": 3, "tokens": tokens}, 1)
            assert_close(compiled(**inputs), original(**inputs))
        model(**part.file.inputs({"batch": 1, "tokens": 13}, 1))
    assert len(graphs) == 1 and fast.CALLS["block"] == 3


@pytest.mark.parametrize("sizes_vary", [False, True])
@pytest.mark.parametrize("checked", [[(2, 4), (8, 32)], [(3, 9), (9, 15), (0, 5)], [(2, 12), (6, 6), (5, 18)]])
def test_the_record_as_code_vouches_for_the_same_calls(checked, sizes_vary):
    def signature(a, b):
        return [f"float32[{a}, {b}]", f"float32[{b}]"]

    calls = [{"arguments": signature(a, b), "params": {"a": a, "b": b}, "slower": a == 6} for a, b in checked]
    record, names = CheckedCalls(calls, ["x", "w"], sizes_vary), {"torch": torch}
    exec(record.source(), names)
    for a, b in itertools.product(range(11), range(34)):
        is_vouched = not isinstance(record.strides_for(signature(a, b)), str)
        assert names["vouches"]((torch.empty(a, b), torch.empty(b))) == is_vouched
    assert not names["vouches"]((torch.empty(checked[0]), torch.empty(checked[0][1]).half()))


def test_a_mask_is_spare_only_with_the_recorded_config(tmp_path):
    pytest.importorskip("transformers")
    part = extracted(tmp_path, HEAD + MISTRAL)
    original, model, _ = both_models(part)
    inputs, compiled = part.file.inputs({"tokens": 16}, 1), run_as("static", model, graphs := [])
    model.config._name_or_path = "another/checkpoint"
    assert_close(compiled(**inputs).logits, original(**inputs).logits)
    assert "warplog.mistral_decoder_layer" in graphs[0].code
    original.config.sliding_window = model.config.sliding_window = 4
    with pytest.warns(UserWarning, match="runs its own forward"):
        assert_close(compiled(**inputs).logits, original(**inputs).logits)


@MODES
def test_gradients_that_were_not_recorded_are_the_module_s_own(set_up, mode):
    original, model, _ = both_models(set_up)
    x = torch.randn(16, 64, requires_grad=True)
    with torch.enable_grad(), set_up.file.program.running("the step"):
        with pytest.warns(UserWarning, match=r"use torch.no_grad\(\)"):
            got = torch.autograd.grad(run_as(mode, model)(x).sum(), x)
        assert_close(got, torch.autograd.grad(original(x).sum(), x))


@pytest.mark.parametrize("mode", ["eager", "static"])
@pytest.mark.parametrize(
    "change",
    [
        lambda block: setattr(block, "act", F.gelu),
        lambda block: setattr(block, "act", torch.nn.GELU()),
        lambda block: setattr(block, "act", functools.partial(F.leaky_relu, negative_slope=0.5)),
        lambda block: setattr(block, "last", lambda x: x.cos()),
        lambda block: setattr(block.up, "bias", None),
        lambda block: block.powers.append(3),
        lambda block: setattr(block, "_shift", 2.0),
        lambda block: setattr(block.config, "factor", 3.0),
        lambda block: setattr(block.config, "more", 2),
        lambda block: setattr(block, "config", SimpleNamespace(factor=3.0)),
    ],
)
def test_a_setting_that_the_module_reads_is_guarded(set_up, mode, change):
    _, model, fast = both_models(set_up)
    x, run = torch.randn(16, 64), run_as(mode, model)
    model.config.path = "another"
    with set_up.file.program.running("the step"):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*not its kernel")
            run(x)
        change(model)
        with pytest.warns(UserWarning, match="runs its own forward"):
            got = run(x)
    assert_close(got, fast.remove(model)(x))


@pytest.fixture(scope="module")
def oddly_set_up(tmp_path_factory):
    return extracted(tmp_path_factory.mktemp("odd"), HEAD + ODD_SETTINGS)


@pytest.mark.parametrize("mode", ["eager", "static"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("scale", np.float64(1)),
        ("taps", np.array([1.0, 3.0])),
        ("keep", slice(128, 256)),
        ("config", SimpleNamespace(factor=5.0)),
        ("act", F.gelu),
        ("mix", torch.sigmoid),
    ],
)
def test_settings_of_other_types_are_guarded_and_a_logger_is_not(oddly_set_up, mode, name, value):
    _, model, fast = both_models(oddly_set_up)
    x = torch.randn(16, 64)
    with oddly_set_up.file.program.running("the step"):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*not its kernel")
            model.log.setLevel(model.log.level)  # which empties its cache
            run_as(mode, model)(x)
        setattr(model, name, value)
        with pytest.warns(UserWarning, match="runs its own forward"):
            got = run_as(mode, model)(x)
    assert_close(got, fast.remove(model)(x))


def test_a_convolution_runs_its_kernel_at_every_batch_and_len_gets_a_note(tmp_path):
    text = PADDED.replace("PADDING", "1").replace('"size": ', '"batch": ').replace('"batch": 32', '"batch": 3')
    text = HEAD + text.replace("(size)", "(batch)").replace("2, 8, size, size", "batch, 8, 16, 16")
    part = extracted(tmp_path, text)
    _, model, fast = both_models(part)
    with part.file.program.running("the step"):
        model(torch.randn(9, 8, 16, 16))
    assert fast.CALLS["down"] == 1 and "len(x)" not in str(part.found.notes)

    (tmp_path / "len").mkdir()
    pinned = extracted(tmp_path / "len", text.replace(".mean((2, 3))", ".reshape(len(x), -1)"))
    assert "len(x)" in str(pinned.found.notes)


def test_a_hook_is_named_and_the_kernel_is_back_without_it(set_up):
    def idle(module, given, output):
        pass

    _, model, fast = both_models(set_up)
    with model.up.register_forward_hook(idle), pytest.warns(UserWarning, match=r"Block.up has the hook \S+idle,"):
        model(torch.randn(16, 64))
    model(torch.randn(16, 64))
    assert fast.CALLS["block"] == 1


def test_a_nested_tensor_runs_the_module_s_own_forward(tmp_path):
    original, model, _ = both_models(extracted(tmp_path, HEAD + ENCODER))
    x, padding = torch.randn(2, 16, 64), torch.arange(16) >= torch.tensor([[16], [9]])
    with pytest.warns(UserWarning, match="runs its own forward.*is_nested"):
        assert_close(model(x, src_key_padding_mask=padding), original(x, src_key_padding_mask=padding))


def test_forget_constants_and_apply_have_changed_weights_prepared_again(set_up):
    prepared = """
_plain = custom_kernel

def prepare(constants):
    return [each.clone() for each in constants.values()]

def custom_kernel(data, prepared):
    return _plain((data[0], *prepared))
"""
    original, model, fast = both_models(set_up, prepared)
    original, x = copy.deepcopy(original), torch.randn(16, 64)
    for forget in (fast.forget_constants, lambda: fast.apply(model)):
        model(x)
        for each in (original, model):
            each.up.weight.data += 0.01
        forget()
        assert_close(model(x), original(x))
    assert fast.CALLS["block"] == 4


def test_the_note_on_a_shape_without_a_kernel_gives_the_real_reason(tmp_path):
    (note, *_) = extracted(tmp_path, HEAD + PADDED.replace("PADDING", "size % 7")).found.notes
    assert "gets no kernel at (size=" in note and "a number that follows none of its sizes" in note
