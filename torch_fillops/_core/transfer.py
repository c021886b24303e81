"""Words that the host makes and a kernel reads. No transfer waits for the GPU, and none is overwritten in flight."""

import threading
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._compat.tensors import stream_readers

# CUDA takes so few bytes with the command, at once, without pinned memory or a wait. ROCm would wait.
_INLINE_BYTES = 0 if torch.version.hip else 16384

# A CUDA graph reads these again at every replay, and nothing tells us when the graph is gone.
_captured: set[Tensor] = set()


class Inside(int):
    """An address within a ``Buffer``, counted from its start."""


class _Copy(NamedTuple):
    words: Tensor
    address: int
    arrived: np.ndarray
    """One word of pinned memory, which the GPU sets after the upload. A capture forbids asking an event."""


def send(words: np.ndarray, device: int) -> Tensor:
    """The int64 ``words`` on a device, for launches that are queued next on its current stream."""
    if device < 0:
        return torch.from_numpy(words)
    if words.nbytes <= _INLINE_BYTES and not _is_capturing(device):
        return torch.from_numpy(words).cuda(device, non_blocking=True)
    return _upload(words, torch.empty(len(words), dtype=torch.int64, device=torch.device("cuda", device)))


class Buffer:
    """Words for many launches on one device. Each stream that uses them gets a copy, which stays on the GPU.

    Until the buffer is ``lasting``, it is sent for one use. It becomes so at its first use, so that a list which never
    comes again is not kept.
    """

    def __init__(self, device: int, *, lasting: bool) -> None:
        self.device = device
        self.lasting = lasting
        self._parts = [np.ones(2, np.int64)]  # What `arrived` is set from.
        self._size = 2
        self._relative: list[int] = []
        self._copies: dict[int, _Copy] = {}
        self._on_cpu: np.ndarray | None = None
        if device >= 0:
            self._current_device, self._current_stream = stream_readers()

    def append(self, words: np.ndarray | list[int]) -> Inside:
        """Add int64 words before the first use, and return their place, a multiple of 16 bytes."""
        start, odd = self._size, len(words) % 2
        if isinstance(words, list) and Inside in set(map(type, words)):
            self._relative += [start + i for i, word in enumerate(words) if type(word) is Inside]
        self._parts += [np.asarray(words, np.int64), np.zeros(odd, np.int64)]
        self._size += len(words) + odd
        return Inside(8 * start)

    def locate(self) -> tuple[Tensor, int]:
        """The words and their address, for launches that are queued next on the device's current stream."""
        device = self.device
        if device < 0:
            if self._on_cpu is None:
                words = np.empty(self._size, np.int64)
                words[:] = self._placed_at(words.ctypes.data)
                self._on_cpu = words
            return torch.from_numpy(self._on_cpu), self._on_cpu.ctypes.data
        if device != self._current_device():
            with torch.cuda.device(device):
                return self.locate()
        if torch.cuda.is_current_stream_capturing():
            # The graph may replay on any stream, so it takes a copy that is known to be whole, or uploads its own.
            for copy in tuple(self._copies.values()):
                if copy.arrived[0]:
                    _captured.add(copy.words)
                    return copy.words, copy.address
        elif self.lasting:
            stream = self._current_stream(device)
            copy = self._copies.get(stream) or self._copies.setdefault(stream, self._lasting_copy())
            return copy.words, copy.address
        self.lasting = True
        sent = torch.empty(self._size, dtype=torch.int64, device=torch.device("cuda", device))
        return _upload(self._placed_at(sent.data_ptr()), sent), sent.data_ptr()

    def _placed_at(self, address: int) -> np.ndarray:
        words = np.concatenate(self._parts)
        words[self._relative] += address
        return words

    def _lasting_copy(self) -> _Copy:
        """Another thread allocates it, because this one may be inside a memory pool.

        The owner of a pool may discard its contents or, in ``torch.compile``, hand out its memory again.
        """
        stream, allocated = torch.cuda.current_stream(self.device), Future[Tensor]()

        def allocate() -> None:
            try:
                torch.cuda.set_stream(stream)  # Not as a context, whose exit would start up GPU 0.
                allocated.set_result(torch.empty(self._size, dtype=torch.int64, device=stream.device))
            except Exception as error:
                allocated.set_exception(error)

        threading.Thread(target=allocate).start()  # An executor takes no work once the main thread has returned.
        words = allocated.result()
        _upload(self._placed_at(words.data_ptr()), words)
        arrived = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=True)
        return _Copy(words, words.data_ptr(), arrived.copy_(words[:1], non_blocking=True).numpy())


def _upload(words: np.ndarray, target: Tensor) -> Tensor:
    """torch's allocator of pinned memory holds the staging buffer back until the copy is done."""
    staged = torch.from_numpy(words).pin_memory()
    if _is_capturing(target.get_device()):
        _captured.add(staged)
    return target.copy_(staged, non_blocking=True)


def _is_capturing(device: int) -> bool:
    if device == torch.cuda.current_device():
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
