"""Converts between cuDNN's types and PyTorch's. Clients such as FlashInfer call the private functions too."""

import sys
from importlib.util import find_spec
from typing import Any, Protocol, runtime_checkable

from frontend.enums import DataType_t
from frontend.ir.dtypes import TYPES

from .enums import data_type, fluent


@runtime_checkable
class _TorchType(Protocol):
    is_complex: bool


DataType = data_type | _TorchType | None

_TORCH_NAMES = {data_type[dtype.name]: info.name for dtype, info in TYPES.items()} | {
    data_type.FP4_E2M1: "float4_e2m1fn_x2",
}
_BY_TORCH_NAME = {f"torch.{name}": dtype for dtype, name in _TORCH_NAMES.items()}


def is_torch_available() -> bool:
    return find_spec("torch") is not None


def is_cutlass_available() -> bool:
    return find_spec("cutlass") is not None


def _is_torch_tensor(array: object) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def torch_to_cudnn_data_type(torch_data_type: object) -> data_type | None:
    return _BY_TORCH_NAME.get(str(torch_data_type))


_torch_to_cudnn_data_type = torch_to_cudnn_data_type


def _cudnn_to_torch_data_type(dtype: data_type) -> Any:
    import torch

    return getattr(torch, _TORCH_NAMES.get(data_type.BOOLEAN if dtype is data_type.BYTE_BOOLEAN else dtype, ""), None)


def _library_type(dtype: object) -> data_type:
    if found := dtype if isinstance(dtype, data_type) else _torch_to_cudnn_data_type(dtype):
        return found
    raise TypeError(f"expected a cudnn.data_type or a PyTorch dtype that has one, not {dtype!r}")


def fluent_type(dtype: object) -> DataType_t:
    return DataType_t.NOT_SET if dtype is None else fluent(_library_type(dtype), DataType_t)
