"""Which parts become problems, and what their files say."""

import pytest
import torch

from problems.catalog import resolve
from problems.loading import load
from problems.spec import ProblemError
from sandbox.judge.machine import Machine
from sandbox.models import shares
from sandbox.models.sizes import formula
from sandbox.verdict import Ceilings
from tests.whole_model.helpers import CPU, OWN, extracted

RETURN = "        return Hidden("


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    return extracted(tmp_path_factory.mktemp("own"), OWN)


def test_equal_blocks_are_one_problem(own):
    block = next(problem for problem in own.found.problems if problem.name == "block")
    assert block.modules == ["blocks.0", "blocks.1", "blocks.2"]
    assert own.found.covered + sum(part.share for part in own.found.skipped) == pytest.approx(1, abs=0.02)
    assert own.found.device == "cpu" and block.headroom is None


def test_a_problem_follows_the_sizes_also_at_the_full_shape_which_never_ran(own):
    names = load(own.specs["block"].ref, CPU).names
    assert names["SHAPES"] == [{"batch": 32, "tokens": 128}]
    assert names["CONSTANTS"] == ["norm_weight", "norm_bias", "up_weight", "up_bias", "down_weight", "down_bias"]
    x, gate, *_ = names["generate_input"](batch=5, tokens=11)
    block = own.file.model.blocks[0]
    assert torch.equal(names["reference"](x, gate, *block.parameters()), block(x, gate=gate).states)


def test_the_prompt_shows_the_source_and_only_the_scale_of_the_weights(own):
    statement = own.specs["block"].statement
    assert "self.scale * self.down(inner)" in statement
    assert "torch.randn((256, 64), dtype=torch.float32) * 0.07," in statement
    assert not any(f"{value:.4f}"[1:] in statement for value in own.file.model.blocks[1].up.bias[:20].abs())


def test_extracting_again_gives_the_same_problem(own, tmp_path):
    assert extracted(tmp_path, OWN).files["block"] == own.files["block"]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("x = x if x.sum() > -1e9 else -x", "reads a tensor's values"),
        ("x = x + x[x > 0].sum()", "depends on values"),
        ("x = nn.functional.dropout(x, 0.5)", "random numbers"),
        ("self.last = x", "assigns to self.last"),
        ("x = x + torch.from_numpy(__import__('numpy').ones(64, 'float32'))", "not its own"),
    ],
)
def test_a_part_that_cannot_be_extracted_is_listed_and_its_layers_go_on(tmp_path, line, reason):
    found = extracted(tmp_path, OWN.replace(RETURN, f"        {line}\n{RETURN}")).found
    (block,) = [part for part in found.skipped if part.kind == "Block"]
    assert reason in block.reason and block.share > 0 and len(block.modules) == 3
    assert any("blocks.1.up" in problem.modules for problem in found.problems)


def test_a_shape_that_runs_other_code_is_left_out(tmp_path):
    part = extracted(tmp_path, OWN.replace(RETURN, f"        x = x * 2 if tokens < 10 else x\n{RETURN}"))
    assert load(part.specs["block"].ref, CPU).names["TEST_SHAPES"] == [{"batch": 4, "tokens": 24}]
    assert "block gets no kernel at (batch=3, tokens=7): it runs other code there." in part.found.notes


def test_a_step_that_compiles_the_model_is_extracted_as_if_it_did_not(own, tmp_path):
    step = "\ndef run(model, **inputs):\n    return torch.compile(model, backend='eager')(**inputs)\n"
    assert extracted(tmp_path, OWN + step).files["block"] == own.files["block"]


def test_a_shape_may_hold_a_dtype(tmp_path):
    text = OWN.replace('{"batch"', '{"dtype": torch.float32, "batch"').replace("input(batch,", "input(dtype, batch,")
    assert extracted(tmp_path, text).found.model_dump(mode="json")["shape"]["dtype"] == "torch.float32"


def test_strides_and_masks_are_drawn_as_they_were_seen(tmp_path):
    text = OWN.replace("x = self.embedding(ids)", "x = self.embedding(ids.t()).transpose(0, 1)")
    text = text.replace("torch.rand(batch, 1, 1)", "(torch.rand(batch, 1, 1) < 0.5).expand(batch, tokens, 64)")
    names = load(extracted(tmp_path, text).specs["block"].ref, CPU).names
    x, gate, *_ = names["generate_input"](batch=5, tokens=11)
    assert x.stride() == (64, 320, 1) and gate.stride()[1:] == (0, 0) and gate.dtype == torch.bool
    assert names["AS_DRAWN"] == ["gate"]


CACHED = """
import torch
import torch.nn.functional as F

SHAPES = [{"slots": 500}]
TEST_SHAPES = [{"slots": 40}, {"slots": 70}]


class Step(torch.nn.Linear):
    def forward(self, x, cache, filled, labels, mask):
        cache.index_copy_(0, torch.arange(3) + filled, x)
        return F.cross_entropy(super().forward(x), labels.flatten()) + (cache * mask.T).sum()


def load_model():
    return Step(8, 1000)


def generate_input(slots):
    mask, labels = torch.arange(slots)[None] < 30, torch.tensor([[1, 0, -100]])
    return torch.randn(3, 8), torch.randn(slots, 8), torch.tensor(5), labels, mask
"""


@pytest.fixture(scope="module")
def cached(tmp_path_factory):
    names = load(extracted(tmp_path_factory.mktemp("cached"), CACHED).specs["step"].ref, CPU).names
    torch.manual_seed(0)
    return names, [names["generate_input"](slots=20) for _ in range(300)]


def test_indices_take_every_value_that_is_in_range_and_not_only_those_seen(cached):
    names, draws = cached
    assert names["OUTPUTS"] == ["cache"] and names["CONSTANTS"] == ["weight", "bias"]
    assert {int(filled) for _, _, filled, *_ in draws} == set(range(18))
    labels = torch.cat([drawn[3] for drawn in draws])
    assert labels.min() == -100 and 980 < labels.max() < 1000


def test_a_mask_is_padded_at_either_end_and_is_never_empty(cached):
    masks = torch.cat([drawn[4] for drawn in cached[1]])
    assert masks.any(dim=1).all()
    assert (~masks[:, :6]).all(dim=1).any() and (~masks[:, -6:]).all(dim=1).any()


def test_headroom_is_of_the_time_in_which_the_device_works(tmp_path, monkeypatch):
    """A step may take far longer than that, if the device waits for launches."""
    ceilings = Ceilings(copy_gbps=1e-3, launch_us=0, tflops=dict.fromkeys(("fp16", "fp32"), 1e3))
    monkeypatch.setattr(Machine, "measure_ceilings", lambda self: setattr(self.environment, "ceilings", ceilings))
    monkeypatch.setattr(shares, "shares", lambda *_: ({("", 0): 1.0}, 150.0))
    moved = 4 * (9 * 1000 + 40 * 8 + 2 * 3 * 8)  # bytes: the weights, the cache, and x in and out
    assert extracted(tmp_path, CACHED).found.problems[0].headroom == pytest.approx(1 - moved / 1e3 / 150, abs=0.005)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("return Net().eval()", "return open('no_weights.pt')", "load_model failed at model.py, line 44: FileNotFound"),
        ("return Net().eval()", "return 3", "must return a torch.nn.Module"),
        ("torch.rand(batch, 1, 1)", "torch.rand(9, 9)", "the model's step failed at model.py"),
        ("SHAPES = [{", "SHAPES = [3, {", "SHAPES must be a list of arguments"),
    ],
)
def test_a_broken_model_names_the_cause(tmp_path, old, new, message):
    with pytest.raises(ProblemError, match=message):
        extracted(tmp_path, OWN.replace(old, new))


def test_weights_beside_the_model_file_are_found(tmp_path):
    torch.save(torch.full((400, 64), 0.25), tmp_path / "table.pt")
    loading = "net = Net().eval()\n    net.head.weight.data = torch.load(__file__[:-8] + 'table.pt')\n    return net"
    assert extracted(tmp_path, OWN.replace("return Net().eval()", loading)).file.model.head.weight.mean() == 0.25


@pytest.mark.parametrize(
    ("column", "text"),
    [((7, 7, 7), "7"), ((32, 15, 64), "b * t"), ((4, 6, 8), "2 * b"), ((17, 6, 17), "t + 1"), ((9, 1, 2), None)],
)
def test_an_integer_is_written_in_terms_of_the_sizes(column, text):
    assert formula(column, {"b": (2, 3, 4), "t": (16, 5, 16)}) == text


def test_a_statement_shows_a_forward_that_is_inherited_from_a_library(tmp_path, monkeypatch):
    (package := tmp_path / "site" / "some_layers").mkdir(parents=True)
    (package / "__init__.py").write_text("from .norms import Norm\nraise RuntimeError('never imported')\n")
    (package / "norms.py").write_text(
        "def unused(): ...\ndef halve(x):\n    return x / 2\nclass Base:\n    def forward(self, x):\n"
        "        return halve(x)\nclass Norm(Base): ...\n"
    )
    monkeypatch.syspath_prepend(package.parent)
    (tmp_path / "layer.py").write_text(
        "from some_layers import Norm\nclass Model(Norm): ...\ndef get_inputs(): ...\ndef get_init_inputs(): ...\n"
    )
    statement = resolve(str(tmp_path / "layer.py")).statement
    assert "return halve(x)" in statement and "return x / 2" in statement and "unused" not in statement
