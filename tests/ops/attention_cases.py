"""Attention with every option: as a graph, and as PyTorch computes it."""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import torch
import torch.nn.functional as F

import frontend as fe
from frontend.ops.attention.dropout import DropoutMask
from tests.helpers import Net, bfloat16, configure, dirty_the_memory_pool, exact, gapped, packed, row_major

TORCH_TYPES = {
    np.float16: torch.float16,
    bfloat16: torch.bfloat16,
    np.float32: torch.float32,
    np.float64: torch.float64,
}
LAYOUTS = {
    "bhsd": row_major,
    "bshd": lambda shape: packed(shape, [0, 2, 1, 3]),
    "sbhd": lambda shape: packed(shape, [2, 0, 1, 3]),
    "gapped": gapped,
}
PROBABILITY, SEED, OFFSET = 0.25, 7, 11
FP8_SCALE = 4


def softcap(graph, scores):
    return graph.tanh(scores / 2.0) * 2.0


def softcap_bprop(graph, scores, gradient):
    return graph.tanh_backward(gradient, scores / 2.0)


def stripes(graph, scores):
    distance = graph.gen_index(scores, 2) - graph.gen_index(scores, 3) + graph.gen_index(scores, 1)
    return graph.binary_select(scores, -math.inf, graph.mod(distance, 3))


@dataclass(frozen=True)
class Case:
    dtype: type = np.float16
    batch: int = 2
    heads: tuple = (2, 2, 2)  # of q, k and v
    queries: int = 40
    keys: int = 70
    sizes: tuple = (16, 16)  # of the heads of q and k, and of v
    layout: str = "bhsd"
    scale: str = "number"  # or "by value", or "in memory"
    bottom_right: bool = False
    left: int | None = None
    right: int | None = None
    padded: bool = False
    ragged: bool = False
    page: int = 0
    bias: tuple | None = None  # 1 for each axis along which it varies
    dbias: bool = True
    alibi: bool = False
    dropout: str | None = None  # "random" or "mask"
    sink: bool = False
    score_mod: str | None = None  # "softcap", "softcap with bprop" or "stripes"
    mask: tuple | None = None  # as `bias`. It has empty, full and mixed blocks
    mask_form: str = "select"  # or "select the other", "add" or "bias"
    backward: bool = True
    fp8: type | None = None  # in which K and V are stored, times FP8_SCALE
    seed: int = 0

    @staticmethod
    def random(seed, longest, largest):
        rng = np.random.default_rng(seed)

        def pick(*options):
            return options[rng.integers(len(options))]

        def now_and_then(*options):
            return pick(*options) if rng.random() < 0.3 else None

        sizes = [8 * int(rng.integers(1, largest // 8 + 1)) for _ in range(2)]
        storage = pick("plain", "plain", "padded", "ragged", "paged")
        return Case(
            dtype=pick(np.float16, bfloat16),
            batch=pick(1, 2, 3),
            heads=pick((1, 1, 1), (3, 3, 3), (4, 2, 2), (3, 1, 1), (4, 1, 2)),
            queries=pick(1, *map(int, rng.integers(2, longest, 4))),
            keys=int(rng.integers(1, longest)),
            sizes=pick(tuple(sizes), (sizes[0],) * 2, (min(largest, pick(64, 128)),) * 2),
            layout="bshd" if storage == "ragged" else pick(*LAYOUTS),
            scale=pick("number", "number", "by value", "in memory"),
            bottom_right=pick(False, True),
            left=now_and_then(1, 17, longest // 2),
            right=pick(None, 0, 0, 9),
            padded=storage != "plain",
            ragged=storage == "ragged",
            page=pick(1, 16, 24) if storage == "paged" else 0,
            bias=now_and_then((1, 1, 1, 1), (0, 1, 1, 1), (1, 0, 0, 1), (0, 0, 1, 1)),
            alibi=bool(now_and_then(True)),
            dropout=now_and_then("random", "mask"),
            sink=bool(now_and_then(True)),
            score_mod=now_and_then("softcap", "softcap with bprop", "stripes"),
            backward=storage != "paged",
            mask=pick(None, None, (1, 1, 1, 1), (1, 0, 1, 1), (1, 0, 0, 1), (0, 0, 1, 1)),
            mask_form=pick("select", "select the other", "add", "bias"),
            seed=seed,
        )


class Problem:
    """Whatever lies past a sequence's length, or in no page of it, is NaN."""

    IN_FP8 = ("k", "v")

    def __init__(self, case):
        self.case, self.net = case, Net(case.dtype)
        self.graph, self.rng = self.net.graph, np.random.default_rng(case.seed)
        self.net.rng = self.rng
        self.scores = (case.batch, case.heads[0], case.queries, case.keys)
        self.lengths = {
            name: self.rng.integers(0, most + 1, case.batch) if case.padded else np.full(case.batch, most)
            for name, most in (("q", case.queries), ("kv", case.keys))
        }
        self.arrays, self.settings, self.outputs = {}, {}, {}
        q, k, v = (self._matrix(*spec) for spec in zip("qkv", case.heads, (case.sizes[0], *case.sizes), strict=True))
        self._choose_settings()
        names = ["logit_max", "score_sum_exp"] if case.seed % 4 == 1 else []
        given = {name: self.graph.tensor(fe.Tensor_attributes(data_type=fe.DataType_t.FLOAT)) for name in names}
        o, stats = self._sdpa(q, k, v, self._attributes(configure(fe.SDPA_attributes(), generate_stats=True, **given)))
        for name, tensor in {"o": o, "stats": stats, **given}.items():
            self._output(name, tensor)
        if case.backward:
            self._add_backward(q, k, v, o, self._matrix("do", case.heads[0], case.sizes[1]), stats)

    def _sdpa(self, q, k, v, attributes):
        if self.case.fp8:
            attributes.set_descale_k(self.net.input([1 / FP8_SCALE], dtype=np.float32)).set_descale_v(1 / FP8_SCALE)
        return self.graph.sdpa(q, k, v, attributes)

    def _sdpa_backward(self, *arguments):
        return self.graph.sdpa_backward(*arguments)

    def _lengths_of(self, name):
        return self.lengths["kv" if name in ("k", "v", "dk", "dv") else "q"]

    def _matrix(self, name, heads, size):
        case, lengths = self.case, self._lengths_of(name)
        shape = (case.batch, heads, case.keys if name in "kv" else case.queries, size)
        is_real = np.arange(shape[2])[:, None] < lengths.reshape(-1, 1, 1, 1)
        dtype, scale = (case.fp8, FP8_SCALE) if case.fp8 and name in self.IN_FP8 else (case.dtype, 1)
        values = (self.rng.standard_normal(shape) * scale).astype(dtype).astype(np.float64)
        self.arrays[name] = np.where(is_real, values / scale, 0).astype(case.dtype)
        values = np.where(is_real, values, np.nan).astype(dtype)
        if case.page and name in "kv":
            return self._paged(name, values)
        tensor = self.net.input(values, LAYOUTS[case.layout], dtype)
        if case.ragged:
            rows = values.swapaxes(1, 2)[is_real[:, 0, :, 0]]
            self.net.feeds[tensor] = np.pad(rows, [(0, 1), (0, 0), (0, 0)], constant_values=np.nan)
            self._make_ragged(tensor, lengths)
        return tensor

    def _make_ragged(self, tensor, lengths):
        _, heads, _, size = shape = tensor.get_dim()
        offsets = np.cumsum([0, *lengths]).reshape(-1, 1, 1, 1) * heads * size
        tensor.set_stride(LAYOUTS["bshd"](shape)).set_ragged_offset(self.net.input(offsets, dtype=np.int64))

    def _paged(self, name, values):
        batch, heads, keys, size = values.shape
        page, pages = self.case.page, -(-keys // self.case.page)
        values = np.pad(values, [(0, 0), (0, 0), (0, pages * page - keys), (0, 0)], constant_values=np.nan)
        table = self.rng.permutation(batch * pages)
        container = np.empty((batch * pages, heads, page, size), values.dtype)
        container[table] = values.reshape(batch, heads, pages, page, size).swapaxes(1, 2).reshape(container.shape)
        self.settings[f"paged_attention_{name}_table"] = self.net.input(
            table.reshape(batch, 1, pages, 1), dtype=np.int32
        )
        self.settings["paged_attention_max_seq_len_kv"] = keys
        return self.net.input(container, LAYOUTS[self.case.layout], values.dtype)

    def _choose_settings(self):
        case, net, settings = self.case, self.net, self.settings
        settings["attn_scale"] = self.scale = float(np.float32(case.sizes[0] ** -0.5))
        if case.scale != "number":
            settings["attn_scale"] = net.input([self.scale], dtype=np.float32).set_is_pass_by_value(
                case.scale == "by value"
            )
        if case.bottom_right:
            settings["diagonal_alignment"] = fe.DiagonalAlignment_t.BOTTOM_RIGHT
        for side, bound in (("left", case.left), ("right", case.right)):
            settings |= {} if bound is None else {f"diagonal_band_{side}_bound": bound}
        for name, lengths in self.lengths.items() if case.padded else ():
            settings |= {
                "padding_mask": True,
                f"seq_len_{name}": net.input(lengths.reshape(-1, 1, 1, 1), dtype=np.int32),
            }
        if case.bias:
            settings["bias"] = net.random(
                [size if varies else 1 for size, varies in zip(self.scores, case.bias, strict=True)]
            )
            self.arrays["bias"] = net.feeds[settings["bias"]]
        if case.mask:
            self._choose_mask()
        if case.sink:
            settings["sink_token"] = net.random((1, case.heads[0], 1, 1), dtype=np.float32)
            self.arrays["sink"] = net.feeds[settings["sink_token"]]
        settings["alibi_mask"] = case.alibi
        if case.dropout == "mask":
            self.kept = self.rng.random(self.scores) >= PROBABILITY
            self.dropout = net.input(self.kept), 1 / (1 - PROBABILITY)
        if case.dropout == "random":
            (self.kept,) = DropoutMask(self.scores, PROBABILITY).evaluate(np.array(SEED), np.array(OFFSET))
            self.dropout = PROBABILITY, *(net.input([n], dtype=np.int64) for n in (SEED, OFFSET))

    def _choose_mask(self):
        case, rng = self.case, self.rng
        shape = [size if varies else 1 for size, varies in zip(self.scores, case.mask, strict=True)]
        side = int(rng.choice([32, 50, 128]))
        shares = rng.choice([0, 0, 1, 1, 0.5], [*shape[:2], *(-(-size // side) for size in shape[2:])])
        self.visible = rng.random(shape) < shares.repeat(side, 2).repeat(side, 3)[:, :, : shape[2], : shape[3]]
        if case.mask_form != "bias":
            self.mask = self.net.input(self.visible != (case.mask_form == "select the other"))
        elif case.bias:
            self.mask = self.net.input(np.where(self.visible, 0, -np.inf))
        else:
            self.settings["bias"] = self.net.input(np.where(self.visible, 0, -np.inf))

    def _masked(self, graph, scores):
        match self.case.mask_form:
            case "select":
                return graph.binary_select(scores, -math.inf, self.mask)
            case "select the other":
                return graph.binary_select(-math.inf, scores, self.mask)
            case "add":
                return scores + graph.binary_select(0.0, -math.inf, self.mask).set_data_type(fe.DataType_t.HALF)
        return scores + self.mask if self.case.bias else scores

    def _attributes(self, attributes):
        def score_mod(graph, scores):
            self.unmodified = scores
            if self.case.score_mod:
                scores = (stripes if self.case.score_mod == "stripes" else softcap)(graph, scores)
            return self._masked(graph, scores) if self.case.mask else scores

        if self.case.score_mod or self.case.mask:
            attributes.set_score_mod(score_mod)
        if self.case.dropout:
            attributes.set_dropout(*self.dropout)
        return configure(attributes, **self.settings)

    def _add_backward(self, *inputs):
        attributes = self._attributes(fe.SDPA_backward_attributes())
        if self.case.score_mod == "softcap with bprop":
            attributes.set_score_mod_bprop(lambda graph, gradient: softcap_bprop(graph, self.unmodified, gradient))
        for name, setter in (("bias", attributes.set_dbias), ("sink", attributes.set_dsink_token)):
            if name in self.arrays and (name == "sink" or self.case.dbias):
                self.outputs[f"d{name}"] = self.graph.tensor_like(self.arrays[name])
                setter(self.outputs[f"d{name}"])
        for name, gradient in zip(("dq", "dk", "dv"), self._sdpa_backward(*inputs, attributes), strict=True):
            self._output(name, gradient)

    def _output(self, name, tensor):
        self.outputs[name] = tensor.set_output(True)
        if self.case.ragged:
            self._make_ragged(tensor, self._lengths_of(name))

    def reference(self, dtype):
        """Every step is in this type, as in PyTorch's attention; its softmax and products sum in float32 or better."""
        case, (_, heads, queries, keys) = self.case, self.scores
        x = {name: exact(array).to(dtype).requires_grad_(name != "do") for name, array in self.arrays.items()}
        k, v = (x[name].repeat_interleave(heads // x[name].shape[1], 1) for name in "kv")
        scores = x["q"] @ k.mT * self.scale
        row, column = torch.arange(queries)[:, None], torch.arange(keys)
        rows, columns = (torch.tensor(self.lengths[name]).view(-1, 1, 1, 1) for name in ("q", "kv"))
        visible, distance = (row < rows) & (column < columns), column - row - (columns - rows) * case.bottom_right
        visible = (
            visible & (distance > -(case.left or 2**40)) & (distance <= (2**40 if case.right is None else case.right))
        )
        visible = visible & torch.tensor(self.visible if case.mask else True)
        if case.score_mod == "stripes":
            visible = visible & ((row - column + torch.arange(heads).view(-1, 1, 1)) % 3 != 0)
        elif case.score_mod:
            scores = (scores / 2).tanh() * 2
        scores = (scores + x.get("bias", 0)).to(torch.promote_types(dtype, torch.float32))
        if case.alibi:
            scores = scores + torch.tensor(slopes(heads), dtype=scores.dtype).view(-1, 1, 1) * (column - row)
        sink = x["sink"] if case.sink else torch.tensor(-math.inf)
        sink = sink.where(row < rows, -math.inf)
        scores = torch.cat(
            [scores.masked_fill(~visible, -math.inf), sink.to(scores.dtype).expand(*self.scores[:3], 1)], 3
        )
        is_empty = scores.isneginf().all(3, keepdim=True)
        shares = scores.masked_fill(is_empty, 0).softmax(3).masked_fill(is_empty, 0)
        kept = torch.tensor(self.kept / (1 - PROBABILITY) if case.dropout else 1, dtype=scores.dtype)
        o = (shares[..., :-1] * kept).to(dtype) @ v
        results = {"o": o, "stats": scores.logsumexp(3, keepdim=True)}
        results["logit_max"] = scores.amax(3, keepdim=True)
        results["score_sum_exp"] = (results["stats"] - results["logit_max"]).exp().masked_fill(is_empty, 0)
        if case.backward:
            do = x.pop("do")
            if dtype is not torch.float64:  # PyTorch's fused kernels take each row's delta from the rounded output
                changes, delta = F.pad(do.float() @ v.float().mT * kept, [0, 1]), (o.float() * do).sum(3, keepdim=True)
                scores.register_hook(lambda _: (shares * (changes - delta)).detach())
            o.backward(do)
            results |= {f"d{name}": tensor.grad for name, tensor in x.items()}
        return {name: result.detach().double().numpy() for name, result in results.items()}

    def padded(self, name, result, expected):
        """A ragged result, with the expected values where it has no rows."""
        if not self.case.ragged or name in ("dbias", "dsink"):
            return result.astype(np.float64)
        (_, heads, _, size), lengths = expected.shape, self._lengths_of(name)
        whole, rows = expected.copy(), result.reshape(-1, heads, size)
        for batch, (length, end) in enumerate(zip(lengths, np.cumsum(lengths), strict=True)):
            whole[batch, :, :length] = rows[end - length : end].swapaxes(0, 1)
        return whole

    def run(self, handle, engine=None, index=None):
        """Runs one of the engine's plans."""
        graph = self.graph.build_operation_graph(handle)
        if engine:
            graph.select_engines([engine]).create_plans([fe.HeurMode_t.B])
        if index is None:
            index = self.case.seed % graph.get_execution_plan_count() if engine else 0
        if handle.device.startswith("cuda"):
            dirty_the_memory_pool(sum(8 * math.prod(tensor.get_dim()) for tensor in self.outputs.values()))
        return graph.build_plan_at_index(index).run(self.net.feeds, handle)

    def check(self, handle, engine=None, index=None):
        """A result may be twice as far from float64's as PyTorch's is in the same type.

        In a result of few numbers PyTorch can be exact by luck, so its error counts as at least one rounding.
        """
        expected, pytorch = self.reference(torch.float64), self.reference(TORCH_TYPES[self.case.dtype])
        results = self.run(handle, engine, index)
        for name, tensor in self.outputs.items():
            label, is_finite = f"{name} for {self.case}\n{self.graph.explain()}", np.isfinite(expected[name])
            actual, wanted = self.padded(name, results[tensor], expected[name]), expected[name][is_finite]
            np.testing.assert_array_equal(actual[~is_finite], expected[name][~is_finite], label)
            ours, theirs = (np.abs(x[is_finite] - wanted).max(initial=0) for x in (actual, pytorch[name]))
            rounding = float(ml_dtypes.finfo(self.case.dtype).eps) / 2 * np.abs(wanted).max(initial=1)
            rounding *= math.sqrt(self.case.batch * self.case.queries) if name == "dsink" else 1  # for each term
            assert ours <= 2 * max(theirs, rounding), f"an error of {ours} against PyTorch's {theirs} in {label}"


def slopes(heads):
    whole = 2 ** int(math.log2(heads))
    return [2 ** (-8 * (n + 1) / whole) for n in range(whole)] + (
        slopes(2 * whole)[::2][: heads - whole] if heads > whole else []
    )
