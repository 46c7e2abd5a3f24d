"""Quantized weights in the common formats, with references that use none of our code."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

import frontend as fe
from tests.helpers import data_type

e4m3, e5m2, e8m0, e2m1 = (
    ml_dtypes.float8_e4m3fn,
    ml_dtypes.float8_e5m2,
    ml_dtypes.float8_e8m0fnu,
    ml_dtypes.float4_e2m1fn,
)
NIBBLES = {ml_dtypes.int4: "INT4", ml_dtypes.uint4: "UINT4", e2m1: "FP4_E2M1"}


class Format(NamedTuple):
    codes: type
    block: int | None = None  # None for a whole row
    scale: type | None = None  # None for the io type
    zero: type | None = None


FORMATS = {
    "int8": Format(np.int8),
    "uint8": Format(np.uint8, 64, np.float32, np.uint8),
    "fp8": Format(e4m3, None, np.float32),
    "e5m2": Format(e5m2, 128),
    "mxfp8": Format(e4m3, 32, e8m0),
    "int4": Format(ml_dtypes.int4, 128),
    "uint4": Format(ml_dtypes.uint4, 128, None, np.uint8),
    "mxfp4": Format(e2m1, 32, e8m0),
    "nvfp4": Format(e2m1, 16, e4m3),
}


def packed(codes, axis=-1):
    """The array that stands for the codes in a variant pack."""
    if codes.dtype.type not in NIBBLES:
        return codes
    nibbles = np.moveaxis(codes.view(np.uint8) & 15, axis, -1)
    return np.moveaxis(np.ascontiguousarray(nibbles[..., 0::2] + 16 * nibbles[..., 1::2]), -1, axis)


def declared(net, codes, stride=None, axis=-1):
    dtype = fe.DataType_t[NIBBLES[codes.dtype.type]] if codes.dtype.type in NIBBLES else data_type(codes.dtype)
    tensor = net.graph.tensor(fe.Tensor_attributes(dim=codes.shape, stride=stride, data_type=dtype))
    net.feeds[tensor] = packed(codes, axis)
    return tensor


def random_codes(rng, shape, dtype):
    """Of any finite value."""
    codes = rng.integers(0, 16 if dtype in NIBBLES else 256, shape, np.uint8).view(dtype)
    return np.where(np.isfinite(codes.astype(np.float32)), codes, np.zeros(1, dtype))


def random_weights(net, form, shape):
    """Returns the tensors that dequantize takes, and the weights in the io type."""
    codes, blocks = random_codes(net.rng, shape, form.codes), (*shape[:-1], shape[-1] // (form.block or shape[-1]))
    scale = net.rng.uniform(0.02, 0.5, blocks).astype(form.scale or net.dtype)
    zero = net.rng.integers(0, 16, blocks).astype(form.zero) if form.zero else np.zeros(blocks)

    def spread(x):
        return x.astype(np.float32).repeat(shape[-1] // blocks[-1], -1)

    weights = ((codes.astype(np.float32) - spread(zero)) * spread(scale)).astype(net.dtype)
    return [declared(net, each) for each in (codes, scale, zero)[: 3 if form.zero else 2]], weights
