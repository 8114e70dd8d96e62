"""Extracting and assembling without a model. No figure here was measured."""

from agent.errors import UserError
from agent.whole_model.kernel_choice import chosen_kernel
from agent.whole_model.manifest import MANIFEST
from sandbox.models.messages import (
    AppliedKernel,
    Assembly,
    DroppedKernel,
    ExtractedProblem,
    Extraction,
    ModelPeer,
    SkippedPart,
)
from tests.loop.verdicts import BASELINE_MS

PROBLEM = '''"""The {name} of a made-up model."""

import torch


def reference(x):
    return x * {factor}


def generate_input(n):
    return (torch.randn(n),)


SHAPES = [{{"n": 64}}]
'''


class FakeWholeModel:
    """Extracts and assembles a made-up model, whose file has a line `NAME SHARE FACTOR` for each part."""

    def __init__(self, judge, file):
        self.judge, self.file = judge, file
        self.extractions, self.assembled, self.drops = 0, [], {}
        file.write_text("block 0.6 2\nhead 0.3 2\nnorm 0.002 2\n")

    def is_current(self, model_file, directory):
        return (directory / MANIFEST).read_text() == self.file.read_text()

    def extract(self, model_file, directory, judge, on_phase=None):
        if "raise" in self.file.read_text():
            raise UserError("load_model() failed")
        self.extractions += 1
        directory.mkdir()
        (directory / MANIFEST).write_text(self.file.read_text())
        self.problems = []
        for name, share, factor in map(str.split, self.file.read_text().splitlines()):
            (path := directory / f"{name}.py").write_text(PROBLEM.format(name=name, factor=factor))
            where = {"name": name, "path": str(path), "kind": name.title(), "modules": [f"0.{name}", f"1.{name}"]}
            self.problems.append(ExtractedProblem(**where, share=share, time_ms=100 * float(share)))
        skipped = SkippedPart(
            kind="Router", modules=["router"], share=0.05, reason="its shapes depend on its <b>values"
        )
        covered = sum(problem.share for problem in self.problems)
        step = self._step() | {"notes": ["block gets no kernel at (n=7): it runs other code there."]}
        return Extraction(**step, time_ms=100, covered=covered, problems=self.problems, skipped=[skipped])

    def check_output(self, output, model_file):
        if output.resolve() == self.file:
            raise UserError(f"{output} is the model's own file")

    def assemble(self, directory, sessions, output, judge, on_phase=None):
        self.assembled = [(session.problem.ref.name, chosen_kernel(session).time_ms) for session in sessions]
        output.write_text("def apply(model): ...\n")
        result, ms = Assembly(**self._step(), path=str(output), error=2e-7, allowed_error=1e-6), 100.0
        for session in sessions:
            part = next(problem for problem in self.problems if problem.name == session.problem.ref.name)
            kernel = {"problem": part.name, "share": part.share, "step": chosen_kernel(session).index, "error": 1e-7}
            if part.name in self.drops:
                result.dropped.append(DroppedKernel(**kernel, reason=self.drops[part.name]))
                continue
            after = part.time_ms * chosen_kernel(session).time_ms / BASELINE_MS
            result.applied.append(AppliedKernel(**kernel, before_ms=part.time_ms, after_ms=after))
            ms -= part.time_ms - after
        result.original_ms = {"eager": 100.0, "torch.compile": 80.0}
        result.assembled_ms = {"eager": ms, "torch.compile": ms + 1}
        result.time_ms, result.speedup, result.peer_ratio, result.fastest_peer = ms, 100 / ms, 80 / ms, "torch.compile"
        result.original_peak_bytes = {"eager": 3 << 30}
        result.peers = [ModelPeer(name="$rough$", ms={"eager": 90}, peak_bytes={"eager": 1 << 30}, equal_work=False)]
        result.message = "Made up for a test."
        return result

    def _step(self):
        return {"model": self.file.name, "device": self.judge.environment.device, "size": "full", "shape": {"batch": 8}}
