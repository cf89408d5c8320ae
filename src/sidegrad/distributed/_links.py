"""Pass trees of tensors from each rank to the next, while both work."""

import contextlib
import pickle
from collections import deque
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sidegrad._text import add_context
from sidegrad._torch import trees

_HEADER_BYTES = 2**14
_INTERFACE = "On several machines, set GLOO_SOCKET_IFNAME to the interface that joins them."


class Links:
    """Headers go by a gloo group of their own, so that reading one never waits for a device.

    NCCL takes a group's messages in order, so a rank's two links lie in different groups.
    """

    def __init__(self, device: torch.device, depth: int, timeout: timedelta) -> None:
        self.device, self.depth, self.rank = device, depth, dist.get_rank()
        try:
            self.control: Any = dist.new_group(timeout=timeout, backend="gloo")
        except RuntimeError as error:
            add_context(error, _INTERFACE)
            raise
        self.groups: list[Any] = [self.control] * 2
        if device.type != "cpu":
            backend = dist.Backend.default_device_backend_map.get(device.type)
            if backend in (None, "gloo") or not dist.is_backend_available(backend):
                raise ValueError(
                    f"This torch has no backend that sends tensors on {device.type}. Use "
                    'device="cpu", or a build with NCCL.'
                )
            self.groups = [dist.new_group(timeout=timeout, backend=backend) for _ in range(2)]
        self.outgoing: Any = self.groups[self.rank % 2]
        self.incoming: Any = self.groups[1 - self.rank % 2]
        self.sending: deque[list[Any]] = deque()

    def send(self, tree: Any) -> None:
        """Start to send `tree`, or None for the end. This waits only if `depth` are under way."""
        tensors = trees.distinct(trees.tensors(tree))
        blanks = [torch.empty(t.shape, dtype=t.dtype, device="meta") for t in tensors]
        packed = pickle.dumps(trees.replaced(tree, tensors, blanks))
        if len(packed) > _HEADER_BYTES:
            raise ValueError(
                f"A batch holds {len(packed):,} bytes besides its tensors, and at most "
                f"{_HEADER_BYTES:,} can be sent. Pass its targets as tensors."
            )
        header = torch.frombuffer(bytearray(packed.ljust(_HEADER_BYTES)), dtype=torch.uint8)
        # Copies, since their owner may write to the tensors while they are under way.
        form: Any = {"memory_format": torch.contiguous_format, "copy": True}
        copies = [tensor.detach().to(self.device, **form) for tensor in tensors]
        with self._explained():
            works = [dist.isend(header, self.rank + 1, self.control, tag=1)]
            works += [dist.isend(_bytes_of(copy), self.rank + 1, self.outgoing) for copy in copies]
        self.sending.append(works)
        while len(self.sending) > (0 if tree is None else self.depth):
            for work in self.sending.popleft():
                self._wait(work)

    def received(self) -> Iterator[Any]:
        """The trees from the rank before. The next one arrives while the caller works."""
        tree, works = self._receive()
        while tree is not None:
            for work in works:
                self._wait(work)
            current, (tree, works) = tree, self._receive()
            yield current

    def shared(self, value: Any) -> Any:
        """Wait until all ranks have ended well, and return the last one's `value`."""
        values = [None] * dist.get_world_size()
        with self._explained():
            dist.all_gather_object(values, value, self.control)
        return values[-1]

    def close(self) -> None:
        """Make the other ranks' waits fail at once: gloo drops its connections at a timeout."""
        if self.device.type != "cpu":
            for group in self.groups:
                group.abort()
        if dist.get_world_size() > 1:
            with contextlib.suppress(RuntimeError):
                nothing = torch.empty(1, device="cpu")
                work: Any = dist.irecv(nothing, group=self.control, tag=2)
                work.wait(timedelta(milliseconds=1))

    def _receive(self) -> tuple[Any, list[Any]]:
        header = torch.empty(_HEADER_BYTES, dtype=torch.uint8, device="cpu")
        with self._explained():
            dist.recv(header, self.rank - 1, self.control, tag=1)
        tree = pickle.loads(header.numpy().tobytes())
        blanks = trees.distinct(trees.tensors(tree))
        tensors: list[Tensor] = [torch.empty_like(t, device=self.device) for t in blanks]
        with self._explained():
            works = [dist.irecv(_bytes_of(t), self.rank - 1, self.incoming) for t in tensors]
        return trees.replaced(tree, blanks, tensors), works

    def _wait(self, work: Any) -> None:
        with self._explained():
            work.wait()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise RuntimeError(
                f"Rank {self.rank} has lost the other ranks of its pipeline. One has failed or has "
                "stopped answering; its own output has the cause."
            ) from error


def _bytes_of(tensor: Tensor) -> Tensor:
    """NCCL knows only some types."""
    return tensor.view(-1).view(torch.uint8)
