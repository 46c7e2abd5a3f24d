"""A row in cuDNN's graph API."""

from contextlib import suppress
from functools import partial
from typing import Any

import cudnn
import torch

from benchmarks.attention_options import graphs
from benchmarks.attention_options.problem import HIDDEN, Arrays, Problem, Statement
from benchmarks.cudnn_peer import TYPES, handle, list_plans

MAX_PLANS = 3
ALL_TYPES = TYPES | {torch.int32: cudnn.data_type.INT32, torch.int64: cudnn.data_type.INT64}


def statements(problem: Problem) -> list[Statement]:
    """A mask is a bias. One that all queries share is tried both as it is and with a row for each."""
    if problem.device == "cuda" and problem.dtype == torch.float32:
        raise NotImplementedError("cuDNN 9.19 builds a plan for float32, which then faults with an illegal address")
    if problem.device == "cuda":
        cudnn.set_stream(handle(), torch.cuda.current_stream().cuda_stream)
    masks = [problem.additive_mask() if problem.row.mask else None]
    if problem.row.mask == "padding":
        masks.append(masks[0].repeat(1, 1, problem.queries, 1))
    return [each for mask in masks for each in graphs.statements(problem, partial(_build, problem, mask), MAX_PLANS)]


def _build(problem: Problem, mask: torch.Tensor | None, way: str, arrays: Arrays) -> list[graphs.Plan]:
    declared = Declaration(problem, arrays, mask)
    getattr(declared, way)()
    graph, plans = declared.graph, list[graphs.Plan]()
    list_plans(graph)

    def execute(index: int, workspace: torch.Tensor, pack: dict[cudnn.tensor, torch.Tensor]) -> None:
        if problem.row.value_size:  # The values start where the keys do.
            pack = pack | {declared.latent: pack[declared.tensors["k"]]}
        graph.execute_plan_at_index(pack | declared.fixed, workspace, index, handle=handle())

    for index in range(graph.get_execution_plan_count()):
        if len(plans) < MAX_PLANS:
            with suppress(cudnn.cudnnGraphNotSupportedError, RuntimeError):  # The heuristics list some that fail.
                graph.build_plan_at_index(index)
                size = max(1, graph.get_workspace_size_plan_at_index(index))
                workspace = torch.empty(size, dtype=torch.uint8, device=problem.device)
                label = f"plan {index}" + ("" if mask is None else f", a bias of {list(mask.shape)}")
                plans.append(graphs.Plan(label, declared.tensors, partial(execute, index, workspace)))
    if not plans:
        raise RuntimeError("none of cuDNN's plans builds")
    return plans


class Declaration:
    """One pass's graph, with its tensor for each array."""

    def __init__(self, problem: Problem, arrays: Arrays, mask: torch.Tensor | None) -> None:
        self._problem, self._row, self._arrays, self._mask = problem, problem.row, arrays, mask
        self.graph = cudnn.pygraph(
            io_data_type=TYPES[problem.dtype],
            intermediate_data_type=cudnn.data_type.FLOAT,
            compute_data_type=cudnn.data_type.FLOAT,
            handle=handle(),
        )
        self.tensors: dict[str, cudnn.tensor] = {}
        self.fixed: dict[cudnn.tensor, torch.Tensor] = {}  # the arrays that only cuDNN needs
        if self._row.value_size:
            self.latent = self._like(problem.values(arrays))
        if self._row.cap:
            self._cap, self._hidden = self._scalar(self._row.cap), self._scalar(HIDDEN)

    def forward(self) -> None:
        row, settings = self._row, self._settings()
        if row.page:
            settings |= {f"paged_attention_{name}_table": self._fixed(self._arrays["table"]) for name in "kv"}
            settings["paged_attention_max_seq_len_kv"] = row.keys
        v = self.latent if row.value_size else self._input("v")
        o, stats = self.graph.sdpa(self._input("q"), self._input("k"), v, generate_stats=row.trains, **settings)
        self._laid_out("o", o.set_output(True))
        if row.trains:
            self._laid_out("stats", stats.set_output(True))

    def backward(self) -> None:
        row, settings = self._row, self._settings()
        if row.has_bias:
            settings["dBias"] = self._input("dbias")
        if row.documents:
            settings |= dict.fromkeys(["max_total_seq_len_q", "max_total_seq_len_kv"], row.batch * row.keys)
        if row.cap:
            settings["score_mod_bprop"] = self._cap_gradient
        gradients = self.graph.sdpa_backward(*map(self._input, ("q", "k", "v", "o", "do", "stats")), **settings)
        for name, gradient in zip(("dq", "dk", "dv"), gradients, strict=True):
            self._laid_out(name, gradient.set_output(True))

    def _settings(self) -> dict[str, Any]:
        row = self._row
        found: dict[str, Any] = {"attn_scale": row.scale, "sliding_window_length": row.window}
        if row.cap:
            found["score_mod"] = self._capped
        else:
            found["use_causal_mask_bottom_right" if row.queries else "use_causal_mask"] = row.causal
        if row.dropout:
            found["dropout"] = (row.dropout, self._input("seed"), self._input("offset"))
        if row.has_bias or row.mask:
            found["bias"] = self._input("bias") if row.has_bias else self._fixed(self._mask)
        if "seq_len_q" in self._arrays:
            found |= {"use_padding_mask": True} | {name: self._input(name) for name in ("seq_len_q", "seq_len_kv")}
        return found

    def _capped(self, graph: cudnn.pygraph, scores: cudnn.tensor) -> cudnn.tensor:
        """cuDNN refuses its own masks beside a score_mod, so the causal mask is part of this one."""
        self._before_tanh = graph.div(a=scores, b=self._cap)
        scores = graph.mul(a=graph.tanh(input=self._before_tanh), b=self._cap)
        if not self._row.causal:
            return scores
        query, key = (graph.gen_index(input=scores, axis=axis).set_data_type(cudnn.data_type.INT32) for axis in (2, 3))
        seen = graph.cmp_ge(input=query, comparison=key, compute_data_type=cudnn.data_type.BOOLEAN)
        return graph.binary_select(input0=scores, input1=self._hidden, mask=seen.set_data_type(cudnn.data_type.BOOLEAN))

    def _cap_gradient(self, graph: cudnn.pygraph, gradient: cudnn.tensor) -> cudnn.tensor:
        """The chain rule step by step, which is the form in cuDNN's own headers."""
        gradient = graph.tanh_backward(loss=graph.mul(a=gradient, b=self._cap), input=self._before_tanh)
        return graph.div(a=gradient, b=self._cap)

    def _input(self, name: str) -> cudnn.tensor:
        if name not in self.tensors:
            self._laid_out(name, self._like(self._arrays[name]))
        return self.tensors[name]

    def _laid_out(self, name: str, tensor: cudnn.tensor) -> None:
        layout = self._problem.layout(name, self._arrays[name])
        tensor.set_dim(layout.dims).set_stride(layout.strides).set_data_type(ALL_TYPES[self._arrays[name].dtype])
        self.tensors[name] = tensor
        if layout.offsets:
            tensor.set_ragged_offset(self._input(layout.offsets))

    def _like(self, x: torch.Tensor, **more: bool) -> cudnn.tensor:
        return self.graph.tensor(dim=list(x.shape), stride=list(x.stride()), data_type=ALL_TYPES[x.dtype], **more)

    def _fixed(self, x: torch.Tensor, **more: bool) -> cudnn.tensor:
        tensor = self._like(x, **more)
        self.fixed[tensor] = x
        return tensor

    def _scalar(self, value: float) -> cudnn.tensor:
        return self._fixed(torch.full([1] * 4, value), is_pass_by_value=True)
