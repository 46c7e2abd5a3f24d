"""A row in the fluent API."""

import math
from functools import partial

import torch
from torch import Tensor

import frontend as fe
from benchmarks.attention_options import graphs
from benchmarks.attention_options.problem import Arrays, Problem, Statement
from benchmarks.problem import new_graph
from frontend.ops.attention.api import Same


def statements(problem: Problem, plans: int) -> list[Statement]:
    handle = fe.create_handle(problem.device)

    def build(way: str, arrays: Arrays) -> list[graphs.Plan]:
        declared = Declaration(problem, arrays)
        graph = getattr(declared, way)().build_operation_graph(handle)
        return [plan(graph, declared.tensors, index) for index in range(graph.get_execution_plan_count())[:plans]]

    def plan(graph: fe.Graph, tensors: dict[str, fe.Tensor_attributes], index: int) -> graphs.Plan:
        size = graph.build_plan_at_index(index).get_workspace_size_plan_at_index(index)
        workspace = torch.empty(size, dtype=torch.uint8, device=problem.device)
        execute = partial(graph.execute_plan_at_index, workspace=workspace, index=index)
        return graphs.Plan(graph.get_plan_name_at_index(index), tensors, execute)

    return graphs.statements(problem, build, plans)


def kept_weights(problem: Problem) -> Tensor:
    """The mask that our dropout draws."""
    row, declared = problem.row, Declaration(problem, problem.arrays)
    dims = [row.batch, row.heads, problem.queries, row.keys]
    dump = declared.graph.tensor(fe.Tensor_attributes().set_dim(dims))
    declared.graph.sdpa(*declared.matrices(), declared.configured(fe.SDPA_attributes()).set_rng_dump(dump))
    inputs = {tensor: problem.arrays[name] for name, tensor in declared.tensors.items()}
    kept = declared.graph.run(inputs, fe.create_handle(problem.device))[dump].bool()
    if abs((share := 1 - kept.count_nonzero().item() / kept.numel()) - row.dropout) > 0.01:
        raise AssertionError(f"dropout of {row.dropout} drops {share:.3f} of the weights")
    return kept


class Declaration:
    """One pass's graph, with its tensor for each array."""

    def __init__(self, problem: Problem, arrays: Arrays) -> None:
        self._problem, self._row, self._arrays = problem, problem.row, arrays
        self.graph = new_graph({"dtype": problem.row.dtype})
        self.tensors = dict[str, fe.Tensor_attributes]()

    def forward(self) -> fe.Graph:
        attributes = self.configured(fe.SDPA_attributes()).set_generate_stats(self._row.trains)
        if self._row.page:
            table = self._input("table")
            attributes.set_paged_attention_k_table(table).set_paged_attention_v_table(table)
        o, stats = self.graph.sdpa(*self.matrices(), attributes)
        self._laid_out("o", o.set_output(True))
        if self._row.trains:
            self._laid_out("stats", stats.set_output(True))
        return self.graph

    def backward(self) -> fe.Graph:
        attributes = self.configured(fe.SDPA_backward_attributes())
        if self._row.has_bias:
            attributes.set_dbias(self._input("dbias"))
        gradients = self.graph.sdpa_backward(*self.matrices(), *map(self._input, ("o", "do", "stats")), attributes)
        for name, gradient in zip(("dq", "dk", "dv"), gradients, strict=True):
            self._laid_out(name, gradient.set_output(True))
        return self.graph

    def matrices(self) -> tuple[fe.Tensor_attributes, ...]:
        q, k, size = self._input("q"), self._input("k"), self._row.value_size
        return q, k, k[:, :, :, :size] if size else self._input("v")

    def configured(self, attributes: Same) -> Same:
        row = self._row
        attributes.set_attn_scale(row.scale)
        (attributes.set_causal_mask_bottom_right if row.queries else attributes.set_causal_mask)(row.causal)
        if row.window:
            attributes.set_sliding_window_length(row.window)
        if row.dropout:
            attributes.set_dropout(row.dropout, self._input("seed"), self._input("offset"))
        if row.has_bias:
            attributes.set_bias(self._input("bias"))
        if row.cap:
            attributes.set_score_mod(lambda graph, scores: row.cap * graph.tanh(scores * (1 / row.cap)))
        if row.mask:
            attributes.set_score_mod(lambda graph, scores: graph.binary_select(scores, -math.inf, self._input("mask")))
        if "seq_len_q" in self._arrays:
            attributes.set_seq_len_q(self._input("seq_len_q")).set_seq_len_kv(self._input("seq_len_kv"))
        return attributes

    def _input(self, name: str) -> fe.Tensor_attributes:
        if name not in self.tensors:
            self._laid_out(name, self.graph.tensor_like(self._arrays[name], name))
        return self.tensors[name]

    def _laid_out(self, name: str, tensor: fe.Tensor_attributes) -> None:
        layout = self._problem.layout(name, self._arrays[name])
        self.tensors[name] = tensor.set_dim(layout.dims).set_stride(layout.strides)
        if layout.offsets:
            tensor.set_ragged_offset(self._input(layout.offsets))
