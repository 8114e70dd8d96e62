"""A model file's `PEERS`, and the compiled modes that they are timed in."""

import json
import sys

import pytest
import torch
from rich.console import Console

from agent.client import JudgeClient
from agent.export import assembled_file
from agent.settings import load_settings
from agent.views.whole_model import show_assembly
from agent.whole_model.assemble import assemble
from agent.whole_model.extract import extract
from agent.whole_model.model_ref import model_ref
from benchmarks import assembled
from benchmarks.architectures import ARCHITECTURES
from problems.spec import ProblemError
from sandbox.models.model_file import ModelFile
from sandbox.models.original import OriginalModel
from sandbox.runner.model_stand import ModelStand
from sandbox.runner.model_step import duplicate
from tests.whole_model.helpers import CPU, OWN

PEERS = """
def skipping(model):
    Block.forward = lambda self, x, gate: Hidden(x)  # for the whole process


def absent(model):
    import no_such_library


PEERS = {"skipping": skipping, "absent": absent, "same": lambda model: __import__("copy").deepcopy(model)}
"""


def model_file(folder, text):
    (folder / "model.py").write_text(text)
    return ModelFile(*model_ref(str(folder / "model.py")), CPU, "small")


def assembled_with_no_kernel(folder, text, **settings):
    (folder / "model.py").write_text(text)
    with JudgeClient(load_settings(**settings)) as judge:
        extract(str(folder / "model.py"), folder / "parts", judge)
        return assemble(folder / "parts", [], folder / "fast.py", judge)


@pytest.mark.slow
def test_peers_are_checked_and_timed_and_one_that_fails_is_noted(tmp_path):
    result = assembled_with_no_kernel(tmp_path, OWN + PEERS, device="cpu")
    assert [(peer.name, peer.equal_work) for peer in result.peers] == [("skipping", False), ("same", True)]
    assert list(result.rival_ms()) == ["eager", "skipping (less than equal work), eager", "same, eager"]
    assert any("absent was left out" in note and "no_such_library" in note for note in result.notes)
    (failed,) = [note for note in result.notes if "failed the check" in note]
    assert failed.startswith("The peer skipping first failed the check in eager mode: on ")
    with (console := Console(width=200)).capture() as shown:
        show_assembly(console, result)
    assert "skipping (less than equal work" in shown.get()


def test_in_the_benchmark_a_peer_changes_no_other_side(tmp_path, monkeypatch, capsys):
    (tmp_path / "with_peers.py").write_text(OWN + PEERS)
    (tmp_path / "no_kernels.py").write_text(assembled_file.frame())
    files = [str(tmp_path / name) for name in ("with_peers.py", "no_kernels.py")]
    monkeypatch.setattr(sys, "argv", ["assembled.py", *files, "--small", "--no-compile"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    with torch.no_grad():
        assembled.main()
    summary = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert list(summary["ms"]) == ["eager", "assembled", "peer skipping", "peer same"]
    assert (summary["less_than_equal_work"], summary["left_out"]) == (["peer skipping"], ["peer absent"])
    assert summary["error"] == 0


def test_peers_must_be_functions(tmp_path):
    with pytest.raises(ProblemError, match="PEERS must give each library a name and a function"):
        model_file(tmp_path, OWN + "PEERS = ['liger']")


def test_a_shape_too_large_for_float64_has_the_limits_of_the_others(tmp_path):
    step = (
        "\ndef run(model, ids, gate):\n    if len(ids) == 4 and gate.dtype == torch.float64:\n"
        "        raise torch.OutOfMemoryError()\n    return model(ids, gate)\n"
    )
    original = OriginalModel(model_file(tmp_path, OWN + step))
    cases = list(map(original.case, original.file.shapes))
    large, small = (original.worst(case, list(case.expected.values()))[2] for case in cases)
    assert large == small < 1e-4 and "does not fit in float64" in original.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama_decoding", "llama_training"])
def test_all_compiling_is_done_before_the_first_step(tmp_path, name):
    pytest.importorskip("transformers")
    original = OriginalModel(model_file(tmp_path, ARCHITECTURES[name]))
    cases = [original.case(original.file.shapes[0]) for _ in range(2)]
    order = original.order(pickled=True)
    with original.file.program.running("the test"):
        stand = ModelStand(order | {"weights": list(map(duplicate, order["weights"]))})
        torch.compiler.reset()
        stand.compile()
        kernels = torch._inductor.metrics.generated_kernel_count
        stand.warm("torch.compile")
        with torch.compiler.set_stance("fail_on_recompile"):
            for case in cases:
                outputs = stand.steps["torch.compile"](case.text, list(map(duplicate, case.tensors)))
                _, error, allowed = original.worst(case, outputs)
                assert error <= allowed
    assert torch._inductor.metrics.generated_kernel_count == kernels


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "modes"), [("llama_decoding", 3), ("llama_training", 2)])
def test_on_a_gpu_a_peer_runs_in_every_mode_and_memory_is_shown(tmp_path, name, modes):
    pytest.importorskip("transformers")
    result = assembled_with_no_kernel(tmp_path, ARCHITECTURES[name] + "PEERS = {'same': lambda model: None}\n")
    print(result.model_dump_json(indent=1))
    (peer,) = result.peers
    assert len(result.original_ms) == len(peer.ms) == modes and peer.equal_work and not result.notes
    assert len(result.original_peak_bytes) == len(peer.peak_bytes) == 2
    assert result.peer_ratio == min(result.rival_ms().values()) / result.time_ms
