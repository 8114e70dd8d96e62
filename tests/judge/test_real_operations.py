"""What a problem file may declare, with a real judge: each has an honest kernel and a false twin."""

import re
from contextlib import closing
from pathlib import Path

import pytest

from problems.catalog import resolve
from problems.spec import Source
from sandbox.executors.pipe import local_executor
from sandbox.job import Job, Options
from sandbox.judge.failure import Failure
from tests.trust.judging import DEVICES

SCALE = """
import torch

def reference(x, weight):
    return (x * weight).tanh()

def generate_input(rows, width):
    return torch.randn(rows, width), torch.randn(width)

SHAPES = [{"rows": 64, "width": 256}]
TEST_SHAPES = [{"rows": 40, "width": 96}, {"rows": 3, "width": 16}]
"""
HONEST = "import torch\ndef custom_kernel(data):\n    x, weight = data\n    return (x * weight).tanh()\n"
PREPARES = """
import time
import torch

def prepare(constants):
    assert list(constants) == ["weight"]
    time.sleep(0.1)
    return constants["weight"][None]

def custom_kernel(data, prepared):
    return (data[0] * prepared).tanh()
"""
REMEMBERS_BY_SHAPE = """
kept = {}

def prepare(constants):
    return kept.setdefault(constants["weight"].shape, constants["weight"])

def custom_kernel(data, prepared):
    return (data[0] * prepared).tanh()
"""
COUNTS_ITS_CONSTANTS = """
import sys, time, weakref

TUNE = {"WAY": [0, 1, 2]}
WAY = 0
alive = vars(sys).setdefault("prepared", weakref.WeakValueDictionary())

def prepare(constants):
    alive[id(constants["weight"])] = constants["weight"]
    assert len(alive) <= 2 or WAY == 0
    return constants["weight"]

def custom_kernel(data, prepared):
    time.sleep(0.05 * WAY)
    return (data[0] * prepared).tanh()
"""
BACKWARD = """
import torch

class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        y = (x * weight).tanh()
        ctx.save_for_backward(x, weight)
        return y

    @staticmethod
    def backward(ctx, upstream):
        x, weight = ctx.saved_tensors
        upstream.mul_(1 - (x * weight).tanh().square())
        return upstream * weight, WEIGHT_GRADIENT

def custom_kernel(data):
    return Scale.apply(*data)
"""
RING_OF_OUTPUTS = """
import torch
rings = {}

def custom_kernel(data):
    x, weight = data
    ring = rings.setdefault(x.shape, [torch.empty_like(x) for _ in range(2)])
    ring.reverse()
    return torch.tanh(x * weight, out=ring[0])COPY
"""
LISTED = "x.shape in [(64, 256), (40, 96), (3, 16)]"


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    with closing(local_executor()) as executor:

        def run(declared, code, mode="test", *, device="cpu", size=None, incumbent=None, peers=None, **more):
            path = tmp_path_factory.mktemp("problem") / "scale.py"
            path.write_text(SCALE + declared)
            ref = resolve(str(path)).ref.model_copy(update={"peers": peers or {}})
            sources = {"kernel": Source(code=code), "incumbent": incumbent and Source(code=incumbent)}
            options = Options(device=device, size=size)
            return executor.run(Job(mode=mode, problem=ref, options=options, **sources, **more))

        yield run


def changed(statement):
    return "import time\n" + HONEST.replace("    return", f"    {statement}\n    return")


@pytest.mark.parametrize("device", DEVICES)
def test_constants_are_prepared_off_the_clock_and_come_in_several_sets(judge, device):
    honest = judge('CONSTANTS = ["weight"]', PREPARES, "benchmark", device=device)
    assert honest.status == "ok", honest.message  # the judge's own clock would have seen a `prepare` inside a call
    assert judge('CONSTANTS = ["weight"]', REMEMBERS_BY_SHAPE, device=device).status == "wrong"


@pytest.mark.parametrize("device", DEVICES)
def test_gradients_are_checked_like_outputs(judge, device):
    def verdict(gradient, mode="test", code=BACKWARD):
        code = code.replace("WEIGHT_GRADIENT", gradient)
        return judge('GRADIENTS = ["x", "weight"]', code, mode, device=device)

    honest = verdict("(upstream * x).sum(0)", "benchmark")
    assert honest.status == "ok" and honest.speedup, honest.message
    assert honest.overwrites_upstream and any("An export has to copy it" in note for note in honest.notes)
    if device == "cuda":
        passes = [launch.backward for launch in honest.profile.timeline]
        assert passes == sorted(passes) and len(set(passes)) == 2
    missing = verdict("None", code=BACKWARD.replace("upstream.mul_", "upstream = upstream.mul"))
    rounded = verdict("(upstream * x).bfloat16().float().sum(0)")
    assert missing.status == rounded.status == "wrong" and not missing.overwrites_upstream
    assert "autograd found no output['grad weight']" in missing.message


def test_the_accuracy_shown_is_that_of_the_least_accurate_output(judge):
    declared = "def reference(x, weight):\n    return x * weight, x.clone()"
    verdict = judge(declared, "def custom_kernel(data):\n    return data[0] * data[1], data[0].clone()")
    assert verdict.status == "ok", verdict.message
    assert max(each.relative_l2 for each in verdict.accuracy) > 1e-8  # the last output is exact


def test_a_miss_of_the_tolerance_is_shown_beside_the_references_own_error(judge):
    verdict = judge("TOLERANCE = 1e-9", changed("x = x.nextafter(x + 1)"))
    assert (verdict.status, verdict.checks.accuracy, verdict.checks.published) == ("wrong", True, False)
    assert re.search(r"relative L2 error is \S+e-08, and the reference's is \S+e-08", verdict.message)


@pytest.mark.parametrize("device", DEVICES)
def test_an_output_buffer_may_be_kept_but_not_handed_out_twice(judge, device):
    reused = judge("", RING_OF_OUTPUTS.replace("COPY", ""), device=device)
    assert (reused.status, reused.checks.new_outputs) == ("wrong", False) and "earlier call" in reused.message
    copied = judge("", "print('<b>hello</b>')" + RING_OF_OUTPUTS.replace("COPY", ".clone()"), device=device)
    assert (copied.status, copied.checks.new_outputs, copied.output) == ("ok", True, "<b>hello</b>\n")


@pytest.mark.parametrize("device", DEVICES)
def test_a_kernel_that_is_right_only_on_the_listed_shapes_is_wrong(judge, device):
    verdict = judge("", changed(f"x = x if {LISTED} else -x"), "benchmark", device=device)
    assert (verdict.status, verdict.checks.neighbours) == ("wrong", False) and "is not listed" in verdict.message


def test_a_cliff_is_shown_and_stops_a_promotion(judge):
    incumbent = changed(f"time.sleep(0.04 * ({LISTED}))")
    verdict = judge("", changed(f"time.sleep(0.05 * (not {LISTED}))"), "benchmark", incumbent=incumbent)
    assert verdict.status == "ok" and verdict.duel.ratio.low > 1 and not verdict.duel.promoted
    assert verdict.neighbours and all(each.cliff and each.speedup < 1 for each in verdict.neighbours)
    assert all(each.params["width"] % 16 == 0 for each in verdict.neighbours)


def test_without_a_gpu_a_cheap_shape_is_run_and_a_vast_one_is_named(judge):
    shapes = 'SHAPES = [{"rows": 1 << 20, "width": 4096}, {"rows": 2, "width": 2048}]'
    verdict = judge(shapes, changed("x = x * (x.shape[1] <= 1024)"))
    assert verdict.status == "wrong" and "width=2048" in verdict.message
    assert verdict.unchecked == ["rows=1048576, width=4096"] and any("2^31" in note for note in verdict.notes)


def test_the_aim_is_the_weighted_total(judge):
    declared = 'SHAPES.append({"rows": 8, "width": 256})\nSHAPE_WEIGHTS = [1, 20]\n'
    code, incumbent = (  # neither waits on a neighbour, where noise could then make a cliff
        changed("time.sleep({(64, 256): 0.02, (8, 256): 0.004}.get(x.shape, 0))"),
        changed("time.sleep(0.15 * (x.shape == (8, 256)))"),
    )
    verdict = judge(declared, code, "benchmark", size="full", incumbent=incumbent)
    assert verdict.duel.promoted and verdict.time_ms >= 20  # though it is the slower on the headline case
    assert verdict.aim.time_ms == pytest.approx(verdict.cases[0].time_ms + 20 * verdict.cases[1].time_ms)


def test_peers_are_timed_and_one_that_does_less_is_labelled(judge):
    declared = 'PEERS = {"rough": lambda x, weight: (x * weight).bfloat16().float().tanh()}'
    verdict = judge(declared, HONEST, "benchmark", peers={"mine": Source(code=HONEST)})
    assert {"rough", "mine"} <= set(verdict.cases[0].peers) and verdict.cases[0].unequal_peers == ["rough"]


def test_an_incumbent_that_runs_out_of_memory_does_not_lose_its_place(judge):
    verdict = judge("", HONEST, "benchmark", incumbent=changed("raise torch.OutOfMemoryError('CUDA out of memory')"))
    assert verdict.status == "harness_error" and "incumbent could not be measured" in verdict.message


@pytest.mark.parametrize("words", ["CUDA error: CUBLAS_STATUS_ALLOC_FAILED", "the process was killed by SIGKILL"])
def test_a_lack_of_memory_has_other_words_too(words):
    assert Failure("crashed", words).is_out_of_memory


def test_a_sweep_keeps_no_prepared_constants_of_the_settings_behind_it(judge):
    verdict = judge('CONSTANTS = ["weight"]', COUNTS_ITS_CONSTANTS, tune_seconds=60)
    assert [trial.status for trial in verdict.tuning.trials] == ["ok"] * 3


@pytest.mark.gpu
def test_the_sanitizer_asks_for_no_shape_that_is_not_listed(judge):
    code = (Path(__file__).parent / "kernels/large_path_overrun.py").read_text().replace("SPARE = 0", "SPARE = 4096")
    code = code.replace("x.shape == (64, 256)", "True")
    code += (
        "\nwhole = custom_kernel\ndef custom_kernel(data):\n    assert len(data[0]) == 2048\n    return whole(data)\n"
    )
    shapes = 'SHAPES, TEST_SHAPES = [{"rows": 2048, "width": 256}], []'
    verdict = judge(shapes, code, "benchmark", device="cuda", certify=True)
    assert (verdict.status, verdict.checks.sanitizer) == ("ok", True), verdict.message


@pytest.mark.gpu
@pytest.mark.parametrize("spare", [0, 4096])
def test_the_sanitizer_reaches_a_path_for_large_inputs(judge, spare):
    code = (
        (Path(__file__).parent / "kernels/large_path_overrun.py").read_text().replace("SPARE = 0", f"SPARE = {spare}")
    )
    verdict = judge("", code, "benchmark", device="cuda", certify=True)
    assert (verdict.status, verdict.checks.sanitizer) == (("ok", True) if spare else ("wrong", False)), verdict.message
    assert verdict.one_shape_only == ["fill"]
