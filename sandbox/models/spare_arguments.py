"""Arguments that a model passes to its modules only while it is traced, and that change nothing.

transformers passes no attention mask where none is needed, but under torch.compile or a CUDA graph it builds one.
A kernel that was checked without it may ignore such a mask, if the model itself is called and set up as it was here.
"""

import contextlib
from functools import partial, reduce
from typing import Any
from unittest import mock

import torch

from problems.importers.judged.tensors import distance
from problems.spec import ProblemError
from sandbox.models import settings
from sandbox.models.listing import seen_in
from sandbox.models.model_file import ModelFile
from sandbox.models.recording import CallKey, ModuleCall, Recording, SeenTensor, signature_of
from sandbox.runner.model_step import tensors_at

_TENSOR = "a tensor"  # as an assembled file describes one


def _arguments(call: ModuleCall) -> dict[str, Any]:
    return {route[0]: value for route, value in call.given.items() if len(route) == 1 and route[0] != "self"}


def _from_inputs(recording: Recording) -> set[int]:
    """The tensors that depend on the values of the model's arguments."""
    root = recording.outermost[0]
    found = {tensor.number for tensor in seen_in(_arguments(root))}
    for each in recording.torch_calls:
        given = [tensor.number for tensor in seen_in((each.arguments, each.named))]
        if found.intersection(given):
            found.update([tensor.number for tensor in seen_in(each.results)] or given)
    return found


def _model_settings(file: ModelFile, takers: set[CallKey]) -> str:
    """Whether an argument is spare may depend on any setting that the model reads outside the calls that take it."""
    reads: list[settings.Reads] = []
    for is_traced in (False, True):
        step = partial(file.step, file.inputs(file.shapes[0], 0))
        with mock.patch.object(torch.compiler, "is_compiling", partial(bool, is_traced)):
            reads += [
                each for keys, each in settings.reads_in(file.model, step).items() if keys and not takers & {*keys}
            ]
    modules = {
        reduce("getattr({}, {!r}, None)".format, name.split(".") if name else (), "model"): module
        for name, module in file.model.named_modules()
    }
    return settings.source(settings.tests(modules, reads, plain=True), "model")


def spare_arguments(file: ModelFile, eager: Recording) -> dict[CallKey, dict[str, Any]]:
    """For each call that has any: their names, and the call of the model in which they are spare."""
    if [call.key for call in eager.outermost] != [("", 0)]:
        return {}
    outer = {n: _TENSOR if isinstance(v, SeenTensor) else v for n, v in _arguments(eager.outermost[0]).items()}
    if not all(type(value) in (bool, int, str) for value in outer.values()):
        return {}
    results, inputs = [], [file.inputs(file.shapes[0], 0) for _ in range(2)]
    with contextlib.suppress(ProblemError):
        with mock.patch.object(torch.compiler, "is_compiling", lambda: True):
            traced = Recording(file.model, file.device, lambda: results.append(file.step(inputs[0])))
        dependent, found = _from_inputs(traced), {}
        model = {"kind": type(file.model).__name__, "signature": signature_of(file.model), "arguments": outer}
        for key in eager.calls.keys() & traced.calls.keys():
            usual = _arguments(eager.calls[key])
            more = {name: value for name, value in _arguments(traced.calls[key]).items() if name not in usual}
            if more and all(isinstance(each, SeenTensor) and each.number not in dependent for each in more.values()):
                found[key] = model | {"spare": list(more)}
        if found:
            ours, theirs = ([t.detach() for t in tensors_at(r).values()] for r in (results[0], file.step(inputs[1])))
            limit = 1e-4 if all(weight.element_size() >= 4 for weight in file.model.parameters()) else 5e-2
            if len(ours) == len(theirs) and distance(ours, theirs) < limit:
                reads = _model_settings(file, set(found))
                return {key: each | {"reads": reads} for key, each in found.items()}
    return {}
