"""The runner's loop: do what the judge asks, one request at a time."""

import contextlib
import ctypes
import socket
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from . import driver, loader, timeline, wire
from .calls import Caller, Violation
from .gradients import one_by_one, with_gradients

Message = dict[str, Any]

_SMALL_OUTPUTS_BYTES = 64 << 20


class Server:
    """Each public method answers the request of its name. A sweep keeps several kernels here, by name."""

    def __init__(self, device: str) -> None:
        self._device = device
        if device == "cuda":
            torch.zeros(1, device="cuda")
        torch.backends.cudnn.allow_tf32 = False  # as in the judge, so that a library call is held to its own precision
        loader.prepare(device)
        self._caller = Caller(device)
        self._kernels: dict[str, loader.Kernel] = {}
        self._code: dict[str, str] = {}
        self._prepared: dict[tuple[str, int], Any] = {}  # what a kernel's `prepare` returned for a set of constants

    def serve(self, link: socket.socket) -> None:
        wire.send(link, {"nonce": ""})
        while True:
            request, fds = wire.receive(link)
            try:
                for (name, size), fd in zip(request.get("arenas", ()), fds, strict=True):
                    self._caller.attach(name, fd, size)
                with torch.no_grad():
                    reply = getattr(self, request["do"])(request)
            except Violation as error:
                reply = {"failure": "violation", "message": str(error)}
            except BaseException as error:  # a kernel's SystemExit is one more way to fail
                status, message = loader.explain(error, self._code.get(request["kernel"], ""))
                fault = driver.lasting_fault() if status == "crashed" and self._device == "cuda" else None
                if fault and fault not in message:  # a library that comes after a fault blames itself
                    message = f"CUDA error: {fault}, in an earlier launch. It came to light as {message}"
                message = message.encode(errors="replace").decode()  # a lone surrogate is not valid JSON
                reply = {"failure": status, "message": message, "report": loader.report()}
            if request["do"] != "call" or request["audit"] or "failure" in reply:
                _flush_prints()
            wire.send(link, {**reply, "nonce": request["nonce"]})

    def load(self, request: Message) -> Message:
        name = request["kernel"]
        self._code[name] = request["code"]
        for file, text in request["support"].items():
            Path(file).parent.mkdir(parents=True, exist_ok=True)
            Path(file).write_text(text, encoding="utf-8")
        kernel = self._kernels[name] = loader.load(
            request["code"],
            request["suffix"],
            device=self._device,
            name=name,
            cu_entry=request["cu_entry"],
        )
        return {"prepares": kernel.prepare is not None}

    def prepare(self, request: Message) -> Message:
        """The input is the constants alone, and the kernel may keep them."""
        prepare = self._kernels[request["kernel"]].prepare
        assert prepare is not None
        key = request["kernel"], request["constants"]
        self._prepared.pop(key, None)
        self._prepared[key] = prepare(self._caller.data(request | {"private": True}))
        if self._device == "cuda":
            driver.call("cuCtxSynchronize")
        return {}

    def forget(self, request: Message) -> Message:
        """Drop what a kernel has prepared."""
        self._prepared = {key: kept for key, kept in self._prepared.items() if key[0] != request["kernel"]}
        return {}

    def call(self, request: Message) -> Message:
        return self._caller.call(self._function(request), request)

    def report(self, request: Message) -> Message:
        return {"report": self._kernels[request["kernel"]].report()}

    def trace(self, request: Message) -> Message:
        clock, data = self._caller.clock, self._caller.data(request)
        function = self._function(request, between_passes=clock.launch_empty)
        return {"launches": timeline.trace(clock, lambda: function(data), request["lead_in_us"])}

    def profile(self, request: Message) -> Message:
        """One call between the marks that tell ncu when to count. The second mark comes early if time runs out."""
        function, data = self._function(request), self._caller.data(request)
        self.trim(request)  # ncu copies all that is allocated, for every launch
        deadline = threading.Timer(request["seconds"], driver.stop_profiler, [torch.cuda.current_device()])
        driver.call("cuCtxSynchronize")
        driver.call("cuProfilerStart")
        deadline.start()
        function(data)
        driver.call("cuCtxSynchronize")
        deadline.cancel()
        driver.call("cuProfilerStop")
        return {}

    def trim(self, request: Message) -> Message:
        """Give cached device memory back."""
        self._caller.earlier_outputs.keep_at_most(_SMALL_OUTPUTS_BYTES)
        if self._device == "cuda":
            torch.cuda.empty_cache()
        return {}

    def _function(self, request: Message, between_passes: Callable[[], None] = lambda: None) -> Callable[[Any], Any]:
        """The whole work of one call."""
        kernel, chosen = self._kernels[request["kernel"]].call, request["constants"]
        forward = kernel if chosen is None else lambda data: kernel(data, self._prepared[request["kernel"], chosen])
        if not request["gradients"]:
            return forward
        if request.get("one_by_one"):
            return one_by_one(forward, request["gradients"])
        return with_gradients(forward, request["gradients"], between_passes, interleaves=bool(request.get("audit")))


def _flush_prints() -> None:
    """Python's buffer, and C's, where a `printf` on the GPU ends up."""
    with contextlib.suppress(Exception):  # a kernel may have closed or replaced the stream
        sys.stdout.flush()
    ctypes.CDLL(None).fflush(None)
