"""Measures one workload: every contender is compiled first, and then timed with the GPU to itself."""

import gc
import re

import torch

import frontend as fe
from benchmarks import attention, layers, memory, networks, ours, peers
from benchmarks.families import Result
from benchmarks.floor import floor_microseconds
from benchmarks.problem import Problem, Workload
from benchmarks.timing import count_launches
from benchmarks.workers import ALONE, Measurement

PROBLEMS = {
    "conv_fprop": layers.convolution,
    "conv_pool": layers.convolution,
    "conv_dgrad": layers.convolution_gradient,
    "conv_wgrad": layers.convolution_gradient,
    "matmul": layers.matmul,
    "maxpool": layers.pooling,
    "avgpool": layers.pooling,
    "gather": memory.gather,
    "layernorm": memory.layernorm,
    "layernorm_backward": memory.layernorm_backward,
    "rmsnorm": memory.rmsnorm,
    "softmax": memory.softmax,
    "silu_mul": memory.silu_mul,
    "batchnorm_relu": memory.batchnorm_relu,
    "batchnorm_backward": memory.batchnorm_backward,
    "groupnorm32_swish": memory.groupnorm32_swish,
    "sdpa": attention.forward,
    "sdpa_backward": attention.backward,
    "resnet50": networks.resnet50,
}


def measure(row: Workload, has_peers: bool, autotune: bool, all_plans: bool, without: list[str]) -> Measurement:
    handle, result = ours.start(), Result()
    torch.manual_seed(0)
    peers.allow_tf32(False)  # For the expected values.
    with peers.untuned():
        problem = _built(row, handle, autotune, [])
        restricted = _built(row, handle, autotune, without) if without else None
        contenders = peers.prepared(row, problem) if has_peers else {}
    gc.freeze()  # or each capture would walk through all of PyTorch

    yield ALONE
    result.ours["Heuristics"] = ours.time_current_plan(problem, handle)
    if row["family"] == "network":
        kernels = count_launches(ours.launcher(problem, handle), problem.operands)
        result.note = f"{kernels} kernels, {problem.graph.get_workspace_size() / 1e6:.1f} MB of workspace"
    if autotune:
        problem.graph.autotune()
        result.ours["Autotuned"] = ours.time_current_plan(problem, handle)
    if row["family"] != "network":
        result.engine = re.split(r"\W", problem.graph.compilation.plan().name)[0]
        result.floor = floor_microseconds(row, problem, torch.cuda.get_device_name())
    if restricted:
        if autotune:
            restricted.graph.autotune()
        result.ours[f"Without {', '.join(without)}"] = ours.time_current_plan(restricted, handle)
    result.peers = peers.timed(contenders, problem)
    yield result.record()
    if all_plans and not ours.print_all_plans(problem, handle):
        raise AssertionError("some plans are wrong")


def _built(row: Workload, handle: fe.Handle, autotune: bool, without: list[str]) -> Problem:
    """Plans of the heuristics' mode B are nearly those that `autotune` times, so they are compiled now."""
    problem = PROBLEMS[row["op"]](row)
    graph = problem.graph.deselect_engines(without).build_operation_graph(handle).create_plans([fe.HeurMode_t.B])
    graph.build_plans(fe.BuildPlanPolicy_t.ALL if autotune else fe.BuildPlanPolicy_t.HEURISTICS_CHOICE)
    graph.build_plan_at_index(0)
    return problem
