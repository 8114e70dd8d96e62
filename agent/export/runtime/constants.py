"""What the kernel's `prepare` made of each set of constants, for as long as they live and stay unchanged."""

import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .trees import fingerprint, is_captured, storage_id, tensors_of, with_tensors

MOST_CHANGES = 3  # each costs a compilation, so after so many the operator stays outside torch.compile's CUDA graphs


@dataclass
class PreparedEntry:
    made: tuple[Any, Any] | None = None  # the constants' state, and what `prepare` made of it
    watched_at: int = -1  # the watch's count when a CUDA graph last took that
    doubtful_at: set[int] = field(default_factory=set)  # the sites that made it, while each may yet write a constant
    storages: set[int] = field(default_factory=set)
    captured: dict[int, Any] = field(default_factory=dict)  # CUDA graphs hold addresses inside these
    watchers: list[Any] = field(default_factory=list)  # weak references that remove this entry


def _borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, without keeping it alive: `prepare` may return a view of a weight."""
    storage = tensor.untyped_storage()
    window = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.new_empty(0).set_(window, tensor.storage_offset(), tensor.shape, tensor.stride())


class CaptureWatch(types.ModuleType):
    """Counts how often constants changed after a CUDA graph took what had been prepared from them.

    A replay runs no Python, but torch.compile tests its guards before each. It guards on an attribute of a module by
    reading it again, where it would trace any other object's property. So code that read `changes` is compiled anew
    when that grows, and its graphs are never replayed.
    """

    def __init__(self) -> None:
        super().__init__("capture_watch")
        self.counters: list[torch.Tensor] = []  # each shares a constant's version, and not its memory
        self.versions: list[int] = []
        self.count = 0

    def add(self, constants: list[torch.Tensor]) -> None:
        for constant in constants:
            counter = constant.detach()
            counter.data = constant.new_empty(0)
            self.counters.append(counter)
            self.versions.append(counter._version)

    def note_change(self) -> None:
        self.counters, self.versions, self.count = [], [], min(self.count + 1, MOST_CHANGES)

    @property
    def changes(self) -> int:
        if [counter._version for counter in self.counters] != self.versions:
            self.note_change()
        return self.count


class PreparedConstants:
    def __init__(self) -> None:
        self._entries: dict[Any, PreparedEntry] = {}
        self.recent: dict[Any, Any] = {}  # for callers to keep what `get` gave; emptied when any is out of date
        self.watch = CaptureWatch()
        register_optimizer_step_post_hook(self._after_step)

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        """A fused optimizer writes its parameters without giving them a new version."""
        weights = [weight for group in optimizer.param_groups for weight in group["params"]] if self._entries else []
        trained = {storage_id(w) for w in weights if type(w) in (torch.nn.Parameter, torch.Tensor) and not w.is_sparse}
        for entry in list(self._entries.values()):
            if entry.storages & trained:
                self._clear(entry)

    def forget(self) -> None:
        for entry in list(self._entries.values()):
            self._clear(entry)

    def _clear(self, entry: PreparedEntry | None) -> None:
        if entry is None or entry.made is None:
            return
        entry.made = None
        self.recent.clear()
        if entry.watched_at == self.watch.count:
            self.watch.note_change()
        entry.watched_at = -1

    def get(self, prepare: Callable[[Any], Any], given: dict[str, Any], used: dict[str, Any], site: int) -> Any:
        """`given` are the caller's constants, and `used` the same in the layout that the kernel needs.

        Compiled code rewrites its temporaries without a new version, so there (`site` is not 0) what is not a
        parameter counts as the same only if it is the same object, at the same place in the graph. It also gives a
        parameter its new version before it writes it. So what a site made is used again only once that site has come
        by twice with one version, which shows that its graph writes none.
        """
        tensors: list[torch.Tensor] = []
        key: list[Any] = [fingerprint(given.values(), tensors)]
        owners: list[Any] = []
        state = []
        for tensor in tensors:
            if tensor.is_inference():  # it has no version, so a change would go unseen
                with torch.no_grad():
                    return prepare(used)
            is_loose = site and not isinstance(tensor, torch.nn.Parameter)
            owners.append(tensor if is_loose else tensor.untyped_storage())
            key.append((site, id(tensor)) if is_loose else (owners[-1]._cdata, tensor.storage_offset()))
            state.append((tensor._version, tensor.data_ptr()))
        entry = self._entries.get(tuple(key)) or self._add(tuple(key), owners)
        is_capturing = is_captured(tensors)
        made = entry.made  # another thread may clear it
        is_current = made is not None and made[0] == state
        if is_current and site in entry.doubtful_at:
            entry.doubtful_at = set()
        if made is None or not is_current or entry.doubtful_at:
            if is_capturing:  # the work is only recorded, so its result is of use to this graph alone
                if site and all(isinstance(tensor, torch.nn.Parameter) for tensor in tensors):
                    self.watch.note_change()  # they were replaced: compile again, or each replay would prepare them
                with torch.no_grad():
                    return prepare(used)
            made, earlier = None, entry.doubtful_at if is_current else set()
            self._clear(entry)
            entry.doubtful_at = earlier | {site} if site else set()
            with torch.inference_mode(False), torch.no_grad():
                own = entry.storages = set(map(storage_id, tensors))
                lent = (_borrowed(each) if storage_id(each) in own else each.detach() for each in tensors_of(used))
                made = entry.made = state, prepare(with_tensors(used, lent))
        if is_capturing:
            entry.captured[id(made[1])] = made[1]
            if entry.watched_at != self.watch.count:
                entry.watched_at = self.watch.count
                self.watch.add(tensors)
        return made[1]

    def _add(self, key: Any, owners: list[Any]) -> PreparedEntry:
        entry = self._entries[key] = PreparedEntry()
        entry.watchers = [weakref.ref(owner, lambda _: self._clear(self._entries.pop(key, None))) for owner in owners]
        return entry
