"""A model of a user's own, and extraction and assembly without a judge's process."""

import copy
import runpy
from types import SimpleNamespace

import torch

from agent.export import assembled_file, export_source
from agent.whole_model.model_ref import model_ref
from problems.catalog import spec_of
from problems.loading import load
from problems.spec import ProblemRef
from sandbox.judge.machine import Machine
from sandbox.models.extraction import Extractor
from sandbox.models.model_file import ModelFile
from sandbox.signature import signature_of
from sandbox.verdict import CheckedCall, Verdict

CPU = torch.device("cpu")
OWN = """
import dataclasses

import torch
from torch import nn

SHAPES = [{"batch": 32, "tokens": 128}]
TEST_SHAPES = [{"batch": 4, "tokens": 24}, {"batch": 3, "tokens": 7}]


@dataclasses.dataclass
class Hidden:
    states: torch.Tensor
    label: str = "block"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(64), nn.Linear(64, 256), nn.Linear(256, 64)
        self.scale = 0.5

    def forward(self, x, *, gate=None):
        batch, tokens, width = x.shape
        inner = self.up(self.norm(x).reshape(batch * tokens, width)).relu()
        return Hidden(x + self.scale * self.down(inner).view(batch, tokens, width) * gate)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(400, 64), nn.Linear(64, 400, bias=False)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head.weight = self.embedding.weight

    def forward(self, ids, gate):
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x, gate=gate).states
        return {"logits": self.head(x)}


def load_model():
    return Net().eval()


def generate_input(batch, tokens):
    return {"ids": torch.randint(400, (batch, tokens)), "gate": torch.rand(batch, 1, 1)}
"""


def extracted(folder, text):
    """The model, the judge's answer, and each problem's spec."""
    (folder / "model.py").write_text(text)
    file, threads = ModelFile(*model_ref(str(folder / "model.py")), CPU, "small"), torch.get_num_threads()
    answer = Extractor(file, Machine("cpu", "none"), lambda _: None).run()
    torch.set_num_threads(threads)
    refs = {n: ProblemRef(name=n, kind="file", files={"p.py": t}, entry="p.py") for n, t in answer.files.items()}
    return SimpleNamespace(
        file=file, found=answer.extraction, files=answer.files, swaps=answer.swaps, folder=folder,
        specs={name: spec_of(ref) for name, ref in refs.items()},
    )  # fmt: skip


def with_references(part, more=""):
    """The names of an assembled file whose kernels are the problems' own references, with `more` code."""
    text = assembled_file.frame()
    for name, spec in part.specs.items():
        problem, calls = load(spec.ref, CPU), []
        for case in (*problem.cases("small").timed, *problem.cases("small").shapes):
            data = problem.generate(case, 0, CPU)[: -1 if problem.gradients else None]
            calls.append(CheckedCall(params=case.params, arguments=signature_of(data)))
        verdict = Verdict(status="ok", device="cpu", size="full", checked_calls=calls)
        export = export_source(spec.starter.model_copy(update={"code": spec.starter.code + more}), spec, verdict)
        text += assembled_file.block(name, part.swaps[name], export.text, verdict)
    (part.folder / "fast.py").write_text(text)
    return SimpleNamespace(**runpy.run_path(str(part.folder / "fast.py")))


def both_models(part, more=""):
    fast = with_references(part, more)
    return part.file.model, fast.apply(copy.deepcopy(part.file.model)), fast
