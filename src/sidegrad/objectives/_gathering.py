"""Take a contrastive batch from all ranks."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from sidegrad import _checks
from sidegrad._kernels.labels import IGNORED_LABEL
from sidegrad._torch.compiling import uncompiled


class Gathering:
    """For an objective with the option `gather`."""

    _has_gathered = False

    def _set_gather(self, gather: bool | int) -> None:
        self.gather = gather if isinstance(gather, bool) else _checks.count(gather, "gather")

    @property
    def needs_forward(self) -> bool:
        """A collective in backward would hang as soon as one rank ran an extra backward."""
        return bool(self.gather)

    def _gathered(
        self, data: Tensor, labels: Tensor, private: bool, runs: int = 1
    ) -> tuple[Tensor, Tensor]:
        """`data` has the samples of so many `runs`."""
        checks = data.is_cpu or not self._has_gathered  # on a device, only once
        most = self.gather if self.gather is True else self.gather * runs
        found = gathered(data, labels, most, private_labels=private, checks=checks)
        self._has_gathered = in_group()
        return found


def in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


@uncompiled("Gathering from other ranks runs outside compiled graphs. Use fullgraph=False.")
def gathered(
    data: Tensor, labels: Tensor, gather: bool | int, *, private_labels: bool, checks: bool
) -> tuple[Tensor, Tensor]:
    """All ranks' samples and labels, with ignored samples as padding.

    Every rank then gets the whole loss, and its gradient for its own samples. DDP takes the
    mean over ranks where the sum is needed, so that gradient is multiplied by their number.
    """
    if not in_group():
        return data, labels
    ranks, rank = dist.get_world_size(), dist.get_rank()
    most = _agreed(data) if gather is True or checks else gather
    most = most if gather is True else gather
    if len(data) > most:
        raise ValueError(
            f"Expected at most gather={most} samples on a rank, found {len(data)}. Raise it to the "
            "largest batch, or pass gather=True."
        )
    if private_labels:  # equal labels on different ranks are different samples
        labels = (labels * ranks + rank).where(labels != IGNORED_LABEL, IGNORED_LABEL)
    labels = F.pad(labels, (0, most - len(data)), value=IGNORED_LABEL)
    data = torch.cat([data, data.new_zeros(most - len(data), *data.shape[1:])])
    parts = _from_all(data.detach())
    parts[rank] = data.detach() + ranks * (data - data.detach())
    return torch.cat(parts), torch.cat(_from_all(labels))


def _agreed(data: Tensor) -> int:
    """The largest batch of any rank, once all are seen to have one shape for a sample."""
    shape = [*data.shape[1:], *[0] * 8][:8]
    sizes = torch.tensor([len(data), *shape, *(-size for size in shape)]).to(data.device)
    dist.all_reduce(sizes, dist.ReduceOp.MAX)
    most, *bounds = sizes.tolist()  # on an accelerator a host sync, which gather=<number> avoids
    if bounds[:8] != [-size for size in bounds[8:]]:
        raise ValueError(
            f"gather needs one shape for a sample on all ranks, and this rank's "
            f"{tuple(data.shape[1:])} is not that of all. Pad or pool to one size."
        )
    return int(most)


def _from_all(tensor: Tensor) -> list[Tensor]:
    tensor = tensor.contiguous()
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return parts
