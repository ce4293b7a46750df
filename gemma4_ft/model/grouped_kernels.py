"""Grouped matrix products in Triton, for the cards on which torch's `grouped_mm` loops and waits.

The rows of `x` are sorted by group, and group g owns the rows `ends[g - 1]` to `ends[g]`. The host never learns those
numbers: it launches as many tiles as any split could need, and each tile finds its own group.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

LAUNCH = {"num_warps": 4, "num_stages": 3}


def tiles(dtype: torch.dtype) -> dict[str, int]:
    """They fit the 48 KB of shared memory that every card has."""
    return {"ROWS": 64, "COLUMNS": 128, "DEPTH": 64 // dtype.itemsize}


def grouped_product(x: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    """As torch's `grouped_mm`: [rows, in] by [groups, in, out] gives [rows, out]."""
    return _GroupedProduct.apply(x, weight, offs)


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        x = x.contiguous()
        ctx.save_for_backward(x, weight, ends)
        groups, depth, columns = weight.shape
        tile, output = tiles(x.dtype), x.new_empty(len(x), columns)
        # Each group may leave one tile of rows partly empty.
        grid = triton.cdiv(columns, tile["COLUMNS"]), triton.cdiv(len(x), tile["ROWS"]) + groups
        sizes = {"GROUPS": groups, "GROUPS_PADDED": triton.next_power_of_2(groups)}
        product_kernel[grid](x, weight, ends, output, depth, columns, *weight.stride(), **sizes, **tile, **LAUNCH)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, ends = ctx.saved_tensors
        groups, depth, columns = weight.shape
        tile, grad_weight, grad = tiles(x.dtype), x.new_empty(weight.shape), grad.contiguous()
        grid = triton.cdiv(columns, tile["COLUMNS"]), triton.cdiv(depth, tile["ROWS"]), groups
        weight_gradient_kernel[grid](x, grad, ends, grad_weight, depth, columns, **tile, **LAUNCH)
        return grouped_product(grad, weight.mT, ends), grad_weight, None


@triton.jit
def product_kernel(  # type: ignore[no-untyped-def]
    x,
    weight,
    ends,
    output,
    depth,
    columns,
    group_stride,
    depth_stride,
    column_stride,
    GROUPS: tl.constexpr,
    GROUPS_PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """output[rows of g] = x[rows of g] @ weight[g]"""
    numbers = tl.arange(0, GROUPS_PADDED)
    stops = tl.load(ends + numbers, numbers < GROUPS, 0)
    starts = tl.load(ends + numbers - 1, (numbers > 0) & (numbers < GROUPS), 0)
    tile_counts = (stops - starts + ROWS - 1) // ROWS
    tile_stops = tl.cumsum(tile_counts, 0)
    tile = tl.program_id(1)
    group = tl.sum((tile_stops <= tile).to(tl.int32), 0)
    if group < GROUPS:
        mine = numbers == group
        first_row = tl.sum(tl.where(mine, starts + (tile - tile_stops + tile_counts) * ROWS, 0), 0)
        row = (first_row + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        row_exists = row < tl.sum(tl.where(mine, stops, 0), 0)
        column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        matrix = weight + group.to(tl.int64) * group_stride

        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, depth, DEPTH):
            inner = start + tl.arange(0, DEPTH)
            left = tl.load(x + row * depth + inner[None, :], row_exists & (inner[None, :] < depth), 0.0)
            at = inner[:, None] * depth_stride + column * column_stride
            right = tl.load(matrix + at, (inner[:, None] < depth) & (column < columns), 0.0)
            total = tl.dot(left, right, total, input_precision="ieee")
        tl.store(output + row * columns + column, total, row_exists & (column < columns))


@triton.jit
def weight_gradient_kernel(  # type: ignore[no-untyped-def]
    x, grad, ends, output, depth, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr
):
    """output[g] = x[rows of g].T @ grad[rows of g]"""
    group = tl.program_id(2)
    first_row = tl.load(ends + group - 1, group > 0, 0)
    stop = tl.load(ends + group)
    inner = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(first_row, stop, DEPTH):
        row = (start + tl.arange(0, DEPTH)).to(tl.int64)
        left = tl.load(x + row[None, :] * depth + inner, (row[None, :] < stop) & (inner < depth), 0.0)
        right = tl.load(grad + row[:, None] * columns + column, (row[:, None] < stop) & (column < columns), 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    at = (group.to(tl.int64) * depth + inner) * columns + column
    tl.store(output + at, total, (inner < depth) & (column < columns))
