"""What every contender is given."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

import frontend as fe

Workload = dict[str, Any]

ROTATED_BYTES = 200e6  # Four times an H100's L2.
MAX_COPIES = 16
# Each workload type as PyTorch's, as ours, and the error that it excuses.
TYPES = {
    "float16": (torch.float16, fe.DataType_t.HALF, 2e-3),
    "bfloat16": (torch.bfloat16, fe.DataType_t.BFLOAT16, 1e-2),
    "tfloat32": (torch.float32, fe.DataType_t.FLOAT, 4e-3),
    "float32": (torch.float32, fe.DataType_t.FLOAT, 1e-4),
}


def load_workloads(name: str = "workloads") -> list[Workload]:
    return [json.loads(line) for line in Path(__file__).with_name(f"{name}.jsonl").read_text().splitlines()]


def random_tensor(shape: list[int], dtype: torch.dtype, layout: str = "contiguous") -> torch.Tensor:
    if layout == "channels_last":
        return random_tensor([shape[0], *shape[2:], shape[1]], dtype).movedim(-1, 1)
    return torch.randn(shape, dtype=dtype, device="cuda")


def new_graph(row: Workload) -> fe.Graph:
    return (
        fe.Graph()
        .set_io_data_type(TYPES[row["dtype"]][1])
        .set_intermediate_data_type(fe.DataType_t.FLOAT)
        .set_compute_data_type(fe.DataType_t.FLOAT)
        .set_allow_tf32(row["dtype"] == "tfloat32")
    )


@dataclass
class Problem:
    operands: list[torch.Tensor]  # The inputs, then the outputs.
    graph: fe.Graph
    tensors: list[fe.Tensor_attributes]  # The graph's tensor for each operand.
    pytorch: Callable[..., object]
    expected: list[torch.Tensor]  # For each output, by PyTorch in float32.
    tolerance: float  # As a fraction of the largest expected value.

    @property
    def arity(self) -> int:
        return len(self.operands) - len(self.expected)

    @cached_property
    def copies(self) -> list[list[torch.Tensor]]:
        """Sets of operands to rotate through, so that L2 does not serve them."""
        count = min(MAX_COPIES, math.ceil(ROTATED_BYTES / sum(operand.nbytes for operand in self.operands)))
        return [self.operands] + [[operand.clone() for operand in self.operands] for _ in range(count - 1)]

    def check(self, call: Callable[..., object]) -> None:
        """Raises unless the call writes the expected values to its last operands."""
        outputs = [output.fill_(math.nan) for output in self.operands[self.arity :]]
        call(*self.operands)
        for output, expected in zip(outputs, self.expected, strict=True):
            largest = expected.nan_to_num(neginf=0).abs().max().item()
            torch.testing.assert_close(output.float(), expected, rtol=0, atol=self.tolerance * largest)
