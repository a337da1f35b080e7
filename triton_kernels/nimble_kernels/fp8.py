"""The fp8 wire format. scatter_rows quantises tokens at the source and restores them at the expert.

A payload is H e4m3 codes, then one exponent byte for each *scale group* of 128 values, padded to a
multiple of 16 bytes. The byte is the biased fp32 exponent e of the group's largest finite value,
and the group's scale is 2 ** (e - 134).

Scales are powers of two, so scaling rounds nothing. They put a group's largest finite value in
[128, 256). That leaves the code of 448 free to mean infinity, which e4m3 lacks. So a NaN or an Inf
arrives as itself, and the other values of its group lose no precision. The kernel makes the codes
with integer operations, because sm80 has no fp8 conversion.
"""

import torch
from torch import Tensor

from nimble_kernels.compiler import cdiv, tl, triton
from nimble_kernels.device_helpers import only_if

FP8_DTYPES = (torch.bfloat16, torch.float16, torch.float32)  # tokens that can be quantised
_SCALE_GROUP = 128  # the Triton code below has it as a literal


def fp8_row_bytes(hidden: int) -> int:
    """Return the bytes in the fp8 payload of a token that has `hidden` values."""
    return cdiv(hidden + cdiv(hidden, _SCALE_GROUP), 16) * 16


@triton.jit
def _quantise(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Turn [groups, 128] fp32 into codes [groups, 128] uint8 and exponents [groups] uint8."""
    bits = values.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF  # 0x7F800000 is infinity, and anything larger is NaN
    largest_finite = tl.max(tl.where(magnitude < 0x7F800000, magnitude, 0), axis=1)
    exponent = tl.maximum(largest_finite >> 23, 8)  # from 8 on, the scale is a normal number
    scaled = tl.abs(values) * ((261 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
    scaled_bits = scaled.to(tl.int32, bitcast=True)
    # Round to 3 bits of mantissa, with ties to even, and change the exponent's bias from 127 to 7.
    normal = ((scaled_bits + 0x7FFFF + ((scaled_bits >> 20) & 1)) >> 20) - (120 << 3)
    # Below 2^-6, codes count steps of 2^-9. Adding 2^14 makes that the step of an fp32.
    subnormal = (scaled + 16384.0).to(tl.int32, bitcast=True) - 0x46800000
    code = tl.where(scaled < 0.015625, subnormal, normal)
    code = tl.where(magnitude == 0x7F800000, 0x7E, code) | ((bits >> 24) & 0x80)  # Inf, and sign
    return tl.where(magnitude > 0x7F800000, 0x7F, code).to(tl.uint8), exponent.to(tl.uint8)


@triton.jit
def _restore(codes: tl.tensor, exponents: tl.tensor, MAX_VALUE: tl.constexpr) -> tl.tensor:
    """Invert `_quantise`. Finite values are clamped to `MAX_VALUE`, so none rounds up to Inf."""
    magnitude = codes.to(tl.int32) & 0x7F
    # Shifted by 7 bits, a code is an fp16 of 1/256 of its value.
    values = (magnitude << 7).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    values *= ((exponents.to(tl.int32) - 7) << 23).to(tl.float32, bitcast=True)[:, None]
    bits = tl.minimum(values, MAX_VALUE).to(tl.int32, bitcast=True)
    bits = tl.where(magnitude < 0x7E, bits, tl.where(magnitude == 0x7E, 0x7F800000, 0x7FC00000))
    return (bits | ((codes.to(tl.int32) & 0x80) << 24)).to(tl.float32, bitcast=True)


@triton.jit
def scatter_fp8_payload(
    tokens: tl.tensor,  # [T, H], one of FP8_DTYPES
    item_row: tl.tensor,  # [ROW_BYTES] uint8, read unless the item is a token
    arena: tl.tensor,  # [any, ROW_BYTES] uint8, written
    expert_rows: tl.tensor,  # [R, H], in the dtype of `tokens`, written
    item_slots: tl.tensor,  # [K + 1] int32
    K: tl.constexpr,
    H: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    MAX_VALUE: tl.constexpr,  # the largest finite value of the tokens' dtype
) -> None:
    """Copy one item to its slots: as fp8 to the arena, and restored to the experts.

    A token whose expert is on its own GPU is quantised and restored too, so that the result does
    not depend on where the expert is.
    """
    location = tl.load(item_slots + K).to(tl.int64)
    for first_group in range(0, (H + 127) // 128, 16):
        groups = first_group + tl.arange(0, 16)
        columns = groups[:, None] * 128 + tl.arange(0, 128)[None, :]
        mask = columns < H
        group_mask = groups * 128 < H
        if location < 0:
            token = tl.load(tokens + (-1 - location) * H + columns, mask=mask, other=0.0)
            codes, exponents = _quantise(token.to(tl.float32))
        else:
            codes = tl.load(item_row + columns, mask=mask, other=0)
            exponents = tl.load(item_row + H + groups, mask=group_mask, other=8)
        restored = _restore(codes, exponents, MAX_VALUE).to(expert_rows.dtype.element_ty)
        for k in range(K):
            slot = tl.load(item_slots + k).to(tl.int64)
            to_expert = (slot >= 0) & ((slot & 1) != 0)  # TO_EXPERT
            to_arena = (slot >= 0) & ((slot & 1) == 0)
            copy = arena + (slot >> 2) * ROW_BYTES
            tl.store(copy + columns, codes, mask=only_if(to_arena, mask))
            tl.store(copy + H + groups, exponents, mask=only_if(to_arena, group_mask))
            expert_row = expert_rows + (slot >> 2) * H
            tl.store(expert_row + columns, restored, mask=only_if(to_expert, mask))


def quantise(tokens: Tensor) -> Tensor:
    """Quantise tokens in plain torch, with the same bits as the kernel.

    Args:
        tokens: [T, H], one of `FP8_DTYPES`.

    Returns:
        [T, fp8_row_bytes(H)] uint8, their payloads.
    """
    values = tokens.float()
    hidden = tokens.shape[1]
    finite = torch.nn.functional.pad(values.abs().nan_to_num(0, 0), (0, -hidden % _SCALE_GROUP))
    largest_finite = finite.unflatten(1, (-1, _SCALE_GROUP)).amax(2)
    exponents = (largest_finite.view(torch.int32) >> 23).clamp(min=8)
    codes = (values / _scales(exponents, hidden)).clamp(-448, 448).to(torch.float8_e4m3fn)
    codes = codes.view(torch.uint8).masked_fill(values.isnan(), 0x7F)  # a NaN's sign varies
    payloads = torch.cat([codes, exponents.to(torch.uint8)], dim=1)
    return torch.nn.functional.pad(payloads, (0, fp8_row_bytes(hidden) - payloads.shape[1]))


def restore(payloads: Tensor, hidden: int, dtype: torch.dtype) -> Tensor:
    """Invert `quantise`, in plain torch.

    Args:
        payloads: [T, fp8_row_bytes(hidden)] uint8.
        hidden: H, the number of values in a token.
        dtype: The dtype of the tokens.

    Returns:
        [T, H] of `dtype`.
    """
    codes = payloads[:, :hidden].view(torch.float8_e4m3fn).float()
    exponents = payloads[:, hidden : hidden + cdiv(hidden, _SCALE_GROUP)]
    values = codes * _scales(exponents, hidden)
    largest = torch.finfo(dtype).max
    values = torch.where(codes.abs() == 448, codes * torch.inf, values.clamp(-largest, largest))
    return values.to(dtype)


def _scales(exponents: Tensor, hidden: int) -> Tensor:
    """Expand exponents [T, groups] into the scale of each value, [T, H] fp32."""
    scales = ((exponents.int() - 7) << 23).view(torch.float32)
    return scales.repeat_interleave(_SCALE_GROUP, dim=1)[:, :hidden]
