"""fp8 in the arena: scatter_rows quantises tokens as it packs them, and restores them as they land.

A payload is H e4m3 codes, then one exponent byte for each block of 128, padded to 16 bytes.
Scales are powers of two, so scaling rounds nothing. They put a block's largest finite value in
[128, 256). That leaves the code of 448 free to mean infinity, which e4m3 lacks, so a NaN or an Inf
arrives as itself and costs its neighbours nothing. Codes are made with integer operations, because
sm80 has no fp8 conversion.
"""

import torch
from torch import Tensor

from nimble_kernels.compiler import cdiv, tl, triton
from nimble_kernels.tables import only_if

FP8_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_BLOCK = 128


def fp8_row_bytes(hidden: int) -> int:
    return cdiv(hidden + cdiv(hidden, _BLOCK), 16) * 16


@triton.jit
def _quantise(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    bits = values.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    exponent = tl.maximum(tl.max(tl.where(size < 0x7F800000, size, 0), axis=1) >> 23, 8)
    scaled = tl.abs(values) * ((261 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
    exact = scaled.to(tl.int32, bitcast=True)
    normal = ((exact + 0x7FFFF + ((exact >> 20) & 1)) >> 20) - (120 << 3)  # to nearest even
    subnormal = (scaled + 16384.0).to(tl.int32, bitcast=True) - 0x46800000  # in steps of 2^-9
    code = tl.where(scaled < 0.015625, subnormal, normal)
    code = tl.where(size == 0x7F800000, 0x7E, code) | ((bits >> 24) & 0x80)
    return tl.where(size > 0x7F800000, 0x7F, code).to(tl.uint8), exponent.to(tl.uint8)


@triton.jit
def _restore(codes: tl.tensor, exponents: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    size = codes.to(tl.int32) & 0x7F
    values = (size << 7).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    values *= ((exponents.to(tl.int32) - 7) << 23).to(tl.float32, bitcast=True)[:, None]
    bits = tl.minimum(values, LARGEST).to(tl.int32, bitcast=True)
    bits = tl.where(size < 0x7E, bits, tl.where(size == 0x7E, 0x7F800000, 0x7FC00000))
    return (bits | ((codes.to(tl.int32) & 0x80) << 24)).to(tl.float32, bitcast=True)


@triton.jit
def copy_as_fp8(
    tokens: tl.tensor,
    held: tl.tensor,
    arena: tl.tensor,
    expert_rows: tl.tensor,
    mine: tl.tensor,
    K: tl.constexpr,
    H: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    LARGEST: tl.constexpr,
) -> None:
    """Copy the item with slots `mine` and the row `held`. Tokens that stay are quantised too."""
    own = tl.load(mine + K).to(tl.int64)
    for first in range(0, (H + 127) // 128, 16):
        blocks = first + tl.arange(0, 16)
        columns = blocks[:, None] * 128 + tl.arange(0, 128)[None, :]
        inside, has_block = columns < H, blocks * 128 < H
        if own < 0:
            token = tl.load(tokens + (-1 - own) * H + columns, mask=inside, other=0.0)
            codes, exponents = _quantise(token.to(tl.float32))
        else:
            codes = tl.load(held + columns, mask=inside, other=0)
            exponents = tl.load(held + H + blocks, mask=has_block, other=8)
        row = _restore(codes, exponents, LARGEST).to(expert_rows.dtype.element_ty)
        for k in range(K):
            slot = tl.load(mine + k).to(tl.int64)
            here, onward = (slot >= 0) & ((slot & 1) != 0), (slot >= 0) & ((slot & 1) == 0)
            copy = arena + (slot >> 2) * ROW_BYTES
            tl.store(copy + columns, codes, mask=only_if(onward, inside))
            tl.store(copy + H + blocks, exponents, mask=only_if(onward, has_block))
            tl.store(expert_rows + (slot >> 2) * H + columns, row, mask=only_if(here, inside))


def _scales(exponents: Tensor, hidden: int) -> Tensor:
    scales = ((exponents.int() - 7) << 23).view(torch.float32)
    return scales.repeat_interleave(_BLOCK, dim=1)[:, :hidden]


def quantise(tokens: Tensor) -> Tensor:
    """Tokens [T, H] as payloads."""
    values, hidden = tokens.float(), tokens.shape[1]
    sizes = torch.nn.functional.pad(values.abs().nan_to_num(0, 0), (0, -hidden % _BLOCK))
    exponents = (sizes.unflatten(1, (-1, _BLOCK)).amax(2).view(torch.int32) >> 23).clamp(min=8)
    codes = (values / _scales(exponents, hidden)).clamp(-448, 448).to(torch.float8_e4m3fn)
    codes = codes.view(torch.uint8).masked_fill(values.isnan(), 0x7F)  # a NaN's sign varies
    packed = torch.cat([codes, exponents.to(torch.uint8)], dim=1)
    return torch.nn.functional.pad(packed, (0, fp8_row_bytes(hidden) - packed.shape[1]))


def restore(packed: Tensor, hidden: int, dtype: torch.dtype) -> Tensor:
    """Payloads as tokens."""
    codes = packed[:, :hidden].view(torch.float8_e4m3fn).float()
    values = codes * _scales(packed[:, hidden : hidden + cdiv(hidden, _BLOCK)], hidden)
    largest = torch.finfo(dtype).max
    values = torch.where(codes.abs() == 448, codes * torch.inf, values.clamp(-largest, largest))
    return values.to(dtype)
