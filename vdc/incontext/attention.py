"""Attention that transfers an analogy across the grid, after Analogist (Gu et al. 2024).

`q`, `k` and `v` are (batch, heads, tokens, head width). Tokens fill a grid of `size` (height,
width) in row-major order, and the grid has `row_count` rows of two cells.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def get_right_column_indices(
    size: tuple[int, int], row_count: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the indices of the tokens centered in (the examples' after cells, the target cell)."""
    height, width = size
    indices = torch.arange(height * width, device=device).view(height, width)[:, (width + 1) // 2 :]
    target_top = (2 * height * (row_count - 1) + row_count - 1) // (2 * row_count)
    return indices[:target_top].flatten(), indices[target_top:].flatten()


def compute_cloned_attention(
    q: Tensor, k: Tensor, v: Tensor, size: tuple[int, int], row_count: int, gain: float
) -> Tensor:
    """Return self-attention in which the right column's scores are copied from the left column.

    A score between the target and an after cell is `gain` times the score between the same
    coordinates in the query and the before cell. Doubling the head width expresses this as plain
    attention, so no score matrix is materialized.
    """
    result, column_offset = F.scaled_dot_product_attention(q, k, v), size[1] // 2
    after_indices, target_indices = get_right_column_indices(size, row_count, q.device)
    if not len(after_indices) or not len(target_indices):
        return result
    head_width = q.shape[-1]
    values = F.pad(v, (0, head_width))  # fused kernels require one width for q, k and v
    for q_indices, k_indices in ((target_indices, after_indices), (after_indices, target_indices)):
        queries = torch.cat([q[:, :, q_indices], gain * q[:, :, q_indices - column_offset]], -1)
        keys = F.pad(k, (0, head_width))
        keys[:, :, k_indices] = F.pad(k[:, :, k_indices - column_offset], (head_width, 0))
        cloned = F.scaled_dot_product_attention(queries, keys, values, scale=head_width**-0.5)
        result[:, :, q_indices] = cloned[..., :head_width]
    return result


def compute_target_attention(
    q: Tensor, k: Tensor, v: Tensor, size: tuple[int, int], row_count: int
) -> Tensor:
    """Return cross-attention for the tokens of the target cell, and zeros for all others."""
    _, target_indices = get_right_column_indices(size, row_count, q.device)
    result = torch.zeros_like(q)
    result[:, :, target_indices] = F.scaled_dot_product_attention(q[:, :, target_indices], k, v)
    return result
