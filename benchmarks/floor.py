"""The least time in which an H100 or an H200 could run a workload."""

from benchmarks.problem import Problem, Workload
from frontend.planner import roofline

# What a copy and a large matmul reach, in a microsecond.
H100_BYTES, H200_BYTES = 3.0e6, 4.2e6
FLOPS = {"float16": 800e6, "bfloat16": 800e6, "tfloat32": 400e6, "float32": 60e6}


def floor_microseconds(row: Workload, problem: Problem, card: str) -> float:
    """Each operand moves once, and the products are computed as defined."""
    flops = sum(map(roofline.flops, problem.graph.compilation.nodes))
    moved = problem.operands[-1:] * 2 if row["op"] == "gather" else problem.operands
    bandwidth = H200_BYTES if "H200" in card else H100_BYTES
    return max(sum(operand.nbytes for operand in moved) / bandwidth, flops / FLOPS[row["dtype"]])
