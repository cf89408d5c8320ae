"""Products of each row with a few drawn rows, without a copy of all that were drawn."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sidegrad._kernels.closed_forms import is_plain

_ON_CPU, _ON_DEVICE = 2**18, 2**24  # elements that are gathered at once


def drawn_products(rows: Tensor, table: Tensor, chosen: Tensor) -> Tensor:
    """`<rows[i], table[chosen[i, j]]>`, in the shape of `chosen`."""
    if is_plain(rows) and is_plain(table):
        products: Tensor = _InChunksOfRows.apply(rows, table, chosen)
        return products
    return _products(rows, table, chosen)


def _products(rows: Tensor, table: Tensor, chosen: Tensor) -> Tensor:
    drawn = table.index_select(0, chosen.flatten()).view(*chosen.shape, -1)
    return (rows[:, None] @ drawn.mT).squeeze(1)


class _InChunksOfRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, table: Tensor, chosen: Tensor) -> Tensor:
        ctx.save_for_backward(rows, table, chosen)
        most = _ON_CPU if rows.is_cpu else _ON_DEVICE
        size = max(most // (chosen.shape[1] * rows.shape[1]), 1)
        chunks = zip(rows.split(size), chosen.split(size), strict=True)
        return torch.cat([_products(part, table, own) for part, own in chunks])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        rows, table, chosen = ctx.saved_tensors
        if torch.is_grad_enabled():  # embedding_bag has no second derivative
            each = (grad[:, :, None] * rows[:, None]).flatten(0, 1)
            for_table = torch.zeros_like(table).index_add(0, chosen.flatten(), each)
            return (grad[:, :, None] * table[chosen]).sum(1), for_table, None
        rows, table, grad = rows.detach().contiguous(), table.detach(), grad.contiguous()
        for_rows = F.embedding_bag(chosen, table, mode="sum", per_sample_weights=grad)
        # Sorted, the draws of one row of the table form a bag.
        drawn, order = chosen.flatten().sort(stable=True)
        starts = torch.searchsorted(drawn, torch.arange(len(table), device=drawn.device))
        users, weights = order // chosen.shape[1], grad.flatten()[order]
        for_table = F.embedding_bag(users, rows, starts, mode="sum", per_sample_weights=weights)
        return for_rows, for_table, None
