# mypy: ignore-errors
"""A batched symmetric product that computes the tiles on and above the diagonal, and stores each twice."""

import torch
import triton
import triton.language as tl

# These are not autotuned: another tiling would sum in another order, and runs would not repeat.
WARPS, STAGES = 8, 3


def depth_step(dtype: torch.dtype) -> int:
    return 128 // dtype.itemsize


@triton.jit
def symmetric_kernel(
    out,
    left,
    right,
    addend,
    size,
    depth,
    left_batch_stride,
    left_row_stride,
    left_depth_stride,
    right_batch_stride,
    right_depth_stride,
    right_column_stride,
    beta,
    alpha,
    HAS_ADDEND: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH_STEP: tl.constexpr,
):
    # Tile rows t and (tiles - 1 - t) hold tiles + 1 upper tiles together, so the triangle folds into a
    # rectangle. With an odd number of tiles the middle row meets itself, and its second copy is idle.
    tiles = tl.cdiv(size, TILE)
    fold, place = tl.program_id(0) // (tiles + 1), tl.program_id(0) % (tiles + 1)
    in_first = place < tiles - fold
    tile_row = tl.where(in_first, fold, tiles - 1 - fold)
    tile_column = tl.where(in_first, fold + place, place - 1)
    if in_first | (tile_row != fold):
        batch = tl.program_id(1).to(tl.int64)
        rows = (tile_row * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
        columns = (tile_column * TILE + tl.arange(0, TILE)).to(tl.int64)[None, :]
        steps = tl.arange(0, DEPTH_STEP)
        lefts = left + batch * left_batch_stride + rows * left_row_stride + steps[None, :] * left_depth_stride
        rights = right + batch * right_batch_stride + steps[:, None] * right_depth_stride
        rights += columns * right_column_stride

        total = tl.zeros((TILE, TILE), dtype=tl.float32)
        for done in range(0, depth, DEPTH_STEP):
            a = tl.load(lefts, mask=(rows < size) & (steps[None, :] < depth - done), other=0.0)
            b = tl.load(rights, mask=(columns < size) & (steps[:, None] < depth - done), other=0.0)
            total = tl.dot(a, b, total, input_precision="ieee")
            lefts += DEPTH_STEP * left_depth_stride
            rights += DEPTH_STEP * right_depth_stride

        inside = (rows < size) & (columns < size)
        corner = batch * size * size
        total *= alpha
        if HAS_ADDEND:
            total += beta * tl.load(addend + corner + rows * size + columns, mask=inside).to(tl.float32)
        result = total.to(out.dtype.element_ty)
        tl.store(out + corner + rows * size + columns, result, mask=inside)
        if tile_row != tile_column:
            tl.store(out + corner + columns * size + rows, result, mask=inside)


def symmetric_product(out, left, right, addend, beta: float, alpha: float, tile: int) -> None:
    """Compute `Kernels.symmetric_product` in one launch. `out` and `addend` must be contiguous."""
    if not out.is_contiguous() or (addend is not None and not addend.is_contiguous()):
        raise ValueError("The Triton symmetric product needs `out` and `addend` contiguous.")
    batch, size, depth = left.shape
    tiles = triton.cdiv(size, tile)
    symmetric_kernel[(triton.cdiv(tiles, 2) * (tiles + 1), batch)](
        out,
        left,
        right,
        out if addend is None else addend,
        size,
        depth,
        *left.stride(),
        *right.stride(),
        float(beta),
        float(alpha),
        HAS_ADDEND=addend is not None and beta != 0,
        TILE=tile,
        DEPTH_STEP=depth_step(out.dtype),
        num_warps=WARPS,
        num_stages=STAGES,
    )
