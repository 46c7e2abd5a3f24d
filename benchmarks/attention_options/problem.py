"""A row's arrays, and the results that are expected of them."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.attention_options.rows import Row
from benchmarks.problem import MAX_COPIES, ROTATED_BYTES, TYPES

Arrays = dict[str, Tensor]
Call = Callable[[], Sequence[Tensor]]  # returns the output; or the gradients of q, k, v and the bias
# One way to give a row to a library. It yields a label and a call for each pass, and is resumed once that call has run.
Statement = Callable[[Arrays], Iterator[tuple[str, Call]]]

HIDDEN = -30000.0  # as a bias; its weight is exactly 0
_MATRICES = ("q", "k", "v", "o", "do", "dq", "dk", "dv", "stats")


class Layout(NamedTuple):
    """How a graph API is told of an array."""

    dims: list[int]
    strides: list[int]
    offsets: str | None = None  # the name of the array that holds its ragged offsets


class Problem:
    """Matrices have the axes (batch, heads, length, head size), and are stored with heads inside tokens."""

    def __init__(self, row: Row, device: str) -> None:
        torch.manual_seed(0)  # Lengths are drawn first, on the CPU, so that they are the same on any device.
        self.row, self.device, self.dtype = row, device, TYPES[row.dtype][0]
        self.queries = row.queries or row.keys
        is_padded = row.page or row.mask == "padding"
        self.lengths = torch.randint(row.keys // 4 if is_padded else row.keys, row.keys + 1, [row.batch]).to(device)
        cuts = torch.rand(row.batch, row.keys - 1).argsort()[:, : max(0, row.documents - 1)] + 1
        starts = torch.zeros(row.batch, row.keys, dtype=torch.int32).scatter(1, cuts, 1)
        starts[:, 0] = 1
        self.document = starts.cumsum(1, dtype=torch.int32).to(device)
        # The token at which each document starts, and the end of the last. A sequence that is not packed is one.
        self.starts = torch.cat([starts.flatten(), starts[0, :1]]).nonzero()[:, 0].int().to(device)
        self.longest = int(self.starts.diff().max())
        self.arrays = self._matrices() | self._options()

    @cached_property
    def copies(self) -> list[Arrays]:
        """Sets of arrays to rotate through, so that L2 does not serve them."""
        count = math.ceil(ROTATED_BYTES / sum(x.nbytes for x in self.arrays.values())) if self.device == "cuda" else 1
        return [self.arrays] + [
            {n: x.clone() for n, x in self.arrays.items()} for _ in range(1, min(MAX_COPIES, count))
        ]

    @property
    def learned(self) -> list[str]:
        return ["q", "k", "v", "bias"][: 3 + self.row.has_bias]

    def values(self, arrays: Arrays) -> Tensor:
        return arrays["k"][..., : self.row.value_size] if self.row.value_size else arrays["v"]

    def outputs(self, way: str) -> Arrays:
        """New arrays for a pass's results, filled with NaN."""
        if way == "backward":
            return {f"d{name}": torch.full_like(self.arrays[name], math.nan) for name in self.learned}
        row = self.row
        found = {"o": self._random(row.batch, row.heads, self.queries, row.value_size or row.head_size)}
        if row.trains:
            stats = self._random(row.batch, row.heads, self.queries, 1).float()
            found["stats"] = stats if row.documents else stats.contiguous()
        return {name: x.fill_(math.nan) for name, x in found.items()}

    def layout(self, name: str, array: Tensor) -> Layout:
        if not (self.row.documents and name in _MATRICES):
            return Layout(list(array.shape), list(array.stride()))
        _, heads, _, size = array.shape
        offsets = "stats" if name == "stats" else "k" if name[-1] in "kv" else "q"
        dims = [len(self.starts) - 1, heads, self.longest, size]
        return Layout(dims, [self.longest * heads * size, size, heads * size, 1], f"{offsets}_offsets")

    def bound(self, name: str, array: Tensor) -> Tensor:
        """The array as a graph of that layout takes it."""
        return tokens(array) if self.row.documents and name in _MATRICES else array

    def gathered(self, x: Tensor) -> Tensor:
        """Keys or values by sequence, whether or not they are paged."""
        if not self.row.page:
            return x
        return x.transpose(1, 2)[self.arrays["table"][:, 0, :, 0]].flatten(1, 2).transpose(1, 2)

    def visible(self) -> Tensor:
        """Which keys each query sees, by all of the row's masks. It broadcasts to the scores."""
        row, keys = self.row, torch.arange(self.row.keys, device=self.device)
        lengths = self.lengths.view(-1, 1, 1, 1) if row.page or row.mask == "padding" else row.keys
        seen = (keys < lengths).view(-1, 1, 1, row.keys)
        if row.causal or row.mask == "causal":
            own = keys[: self.queries, None] + lengths - self.queries
            seen = seen & (keys <= own) & (keys > own - (row.window or row.keys))
        if row.documents:
            seen = seen & (self.document[:, None, :, None] == self.document[:, None, None, :])
        return seen

    def additive_mask(self) -> Tensor:
        return torch.where(self.visible(), 0, HIDDEN).to(self.dtype)

    def expected(self, kept: Tensor | None) -> dict[str, list[Tensor]]:
        """Each pass's results in float32, a head at a time to save memory. `kept` is dropout's mask."""
        row, hidden, outputs = self.row, ~self.visible()[:, 0], []
        leaves = {n: x.detach().float().requires_grad_(row.trains) for n, x in self.arrays.items() if n in self.learned}
        for head in range(row.heads):
            shared = head * row.kv_heads // row.heads
            k, v = (self.gathered(x[:, shared : shared + 1])[:, 0] for x in (leaves["k"], self.values(leaves)))
            scores = leaves["q"][:, head] * row.scale @ k.mT
            if row.cap:
                scores = row.cap * torch.tanh(scores / row.cap)
            if row.has_bias:
                scores = scores + leaves["bias"][:, head]
            weights = scores.masked_fill(hidden, -math.inf).softmax(2)
            o = (weights if kept is None else weights * kept[:, head] / (1 - row.dropout)) @ v
            if row.trains:
                o.backward(self.arrays["do"][:, head].float())
            outputs.append(o.detach())
        return {"forward": [torch.stack(outputs, 1)], "backward": [leaf.grad for leaf in leaves.values()]}

    def _matrices(self) -> Arrays:
        row = self.row
        held = (row.batch * row.keys // row.page, row.page) if row.page else (row.batch, row.keys)
        found = {"q": self._random(row.batch, row.heads, self.queries, row.head_size)}
        found |= {
            n: self._random(held[0], row.kv_heads, held[1], row.head_size) for n in "kv"[: 2 - bool(row.value_size)]
        }
        if row.cap:
            found["q"] *= 4  # Smaller scores would hardly feel the cap, so the check could not miss it.
        return found | ({"do": torch.randn_like(found["q"])} if row.trains else {})

    def _options(self) -> Arrays:
        row, found = self.row, {}
        if row.has_bias:
            found["bias"] = torch.randn(1, row.heads, self.queries, row.keys, dtype=self.dtype, device=self.device)
        if row.mask:
            found["mask"] = self.visible()
        if row.dropout:
            found |= {"seed": self._column(torch.tensor([1])), "offset": self._column(torch.tensor([0]))}
        if row.documents:
            widths = {"q": row.heads * row.head_size, "k": row.kv_heads * row.head_size, "stats": row.heads}
            found |= {f"{name}_offsets": self._column(self.starts.long() * width) for name, width in widths.items()}
            found |= {name: self._column(self.starts.diff()) for name in ("seq_len_q", "seq_len_kv")}
        if row.page:
            found["table"] = torch.randperm(row.batch * row.keys // row.page).int().view(row.batch, 1, -1, 1)
            found["seq_len_kv"] = self._column(self.lengths.int())
            found["seq_len_q"] = torch.full_like(found["seq_len_kv"], self.queries)
        return {name: x.to(self.device) for name, x in found.items()}

    def _random(self, batch: int, heads: int, length: int, size: int) -> Tensor:
        return torch.randn(batch, length, heads, size, dtype=self.dtype, device=self.device).transpose(1, 2)

    @staticmethod
    def _column(x: Tensor) -> Tensor:
        return x.view(-1, 1, 1, 1)


def tokens(x: Tensor) -> Tensor:
    """A view as (tokens, heads, head size)."""
    return x.transpose(1, 2).flatten(0, 1)
