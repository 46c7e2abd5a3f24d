"""The graphs that `frontend calibrate` times: layers of random sizes, for every engine that has a fitted model."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from math import prod
from random import Random

import frontend as fe
from frontend.ir.layout import channels_last, packed

Tensor = fe.Tensor_attributes
Type = fe.DataType_t
Declared = tuple[Sequence[Tensor], int]  # a layer's outputs, and its multiply-adds

LEAST_ELEMENTS, MOST_ELEMENTS = 2**16, 2**26  # of a layer's largest tensor
MOST_PRODUCTS = {Type.BFLOAT16: 4e10, Type.FLOAT: 8e9}


class Layer:
    """Declares one layer, of the kind that a method names."""

    def __init__(self, random: Random, dtype: Type) -> None:
        self.random, self.graph, self.largest = random, fe.Graph().set_io_data_type(dtype), 0

    def size(self, least: int, most: int, multiple: int = 1) -> int:
        """Evenly spread on a logarithmic scale."""
        return multiple * max(1, round(least * (most / least) ** self.random.random() / multiple))

    def channels(self, least: int, most: int, usual: int) -> int:
        """Mostly a multiple of the usual number. Otherwise rows start inside cache lines, and load more slowly."""
        return self.size(least, most, self.random.choice((usual, usual, 8)))

    def tensor(self, *dims: int, is_image: bool = False) -> Tensor:
        self.largest = max(self.largest, prod(dims))
        return self.graph.tensor(Tensor(dim=dims, stride=packed(dims, channels_last(4) if is_image else None)))

    def matmul(self, rows: tuple[int, int] = (64, 16384)) -> Declared:
        m, n, k = self.size(*rows), self.channels(128, 16384, 64), self.channels(512 if rows[0] < 64 else 64, 8192, 64)
        y = self.tensor(m, k) @ (
            self.tensor(n, k).mT if rows[0] < 64 or self.random.random() < 0.6 else self.tensor(k, n)
        )
        return [self.graph.gelu(y + self.tensor(1, n)) if self.random.random() < 0.5 else y], m * n * k

    def vector(self) -> Declared:
        return self.matmul((1, 1))

    def few_rows(self) -> Declared:
        return self.matmul((2, 32))

    def _convolution(
        self, channels: int, filters: int, groups: int, window: int, stride: int, kind: str, is_image: bool = True
    ) -> Declared:
        batch, side = self.size(1, 128), self.size(7, 112)
        x, w = (batch, groups * channels, side, side), (groups * filters, channels, window, window)
        y = (batch, w[0], *[(side - 1) // stride + 1] * 2)
        *operands, result = {"fprop": (x, w, y), "dgrad": (y, w, x), "wgrad": (y, x, w)}[kind]
        attributes = fe.Conv_attributes().set_stride([stride] * 2).set_padding([window // 2] * 2)
        a, b = (self.tensor(*dims, is_image=is_image) for dims in operands)
        self.largest = max(self.largest, prod(result))
        output = getattr(self.graph, f"conv_{kind}")(a, b, attributes.set_group_count(groups)).set_dim(result)
        return [output], prod(y) * prod(w[1:])

    def convolution(self) -> Declared:
        window, stride = self.random.choice((1, 3, 3)), self.random.choice((1, 1, 2))
        kind = self.random.choice(("fprop", "dgrad", "wgrad"))
        return self._convolution(self.channels(16, 1024, 32), self.channels(16, 1024, 32), 1, window, stride, kind)

    def three_by_three(self) -> Declared:
        return self._convolution(self.size(16, 512, 16), self.size(32, 512, 32), 1, 3, 1, "fprop")

    def stem(self) -> Declared:
        return self._convolution(3, self.size(16, 128, 16), 1, self.random.choice((3, 7)), 2, "fprop")

    def depthwise(self) -> Declared:
        kind = self.random.choice(("fprop", "fprop", "wgrad"))
        return self._convolution(1, 1, self.size(32, 1024, 16), self.random.choice((3, 5, 7)), 1, kind)

    def large_filter(self) -> Declared:
        channels, kind = self.random.choice((1, 1, 16)), self.random.choice(("fprop", "fprop", "wgrad"))
        window = 2 * self.size(4, 15) + 1
        return self._convolution(channels, channels, self.size(16, 512, 16) // channels, window, 1, kind, False)

    def rows(self) -> Declared:
        x = self.tensor(self.size(16, 65536), length := self.size(64, 131072, 8))
        if self.random.random() < 0.4:
            return [self.graph.softmax(x)], 0
        return self.graph.layernorm(x, self.tensor(1, length), self.tensor(1, length))[:1], 0

    def rows_backward(self) -> Declared:
        dims = self.size(256, 65536), self.size(128, 8192, 64)
        return self.graph.layernorm_backward(self.tensor(*dims), self.tensor(*dims), self.tensor(1, dims[1])), 0

    def batch_norm(self) -> Declared:
        channels, side = self.size(16, 1024, 16), self.size(7, 112)
        x = self.tensor(self.size(8, 128), channels, side, side, is_image=True)
        return self.graph.batchnorm(x, self.tensor(1, channels, 1, 1), self.tensor(1, channels, 1, 1))[:1], 0

    def attention(self) -> Declared:
        batch, heads, keys, size = self.size(1, 32), self.size(4, 32, 4), self.size(128, 8192, 64), 64 * self.size(1, 2)
        queries, is_causal = self.random.choice([(1, False), (keys, False), (keys, True)])
        q, k, v = (self.tensor(batch, heads, length, size) for length in (queries, keys, keys))
        o, _ = self.graph.sdpa(q, k, v, fe.SDPA_attributes().set_causal_mask(is_causal))
        is_backward = queries > 1 and self.random.random() < 0.4
        outputs = self.graph.gradients(o, [q, k, v], self.tensor(batch, heads, queries, size)) if is_backward else [o]
        return outputs, 2 * batch * heads * queries * keys * size


_SIXTEEN_BIT = (
    Layer.matmul,
    Layer.convolution,
    Layer.rows,
    Layer.attention,
    Layer.convolution,
    Layer.depthwise,
    Layer.matmul,
)
_RARER = (Layer.vector, Layer.few_rows, Layer.stem, Layer.large_filter, Layer.rows_backward, Layer.batch_norm)
KINDS: list[tuple[Callable[[Layer], Declared], Type]] = [
    *((kind, Type.BFLOAT16) for kind in (*_SIXTEEN_BIT, *_RARER)),
    (Layer.matmul, Type.FLOAT),
    (Layer.three_by_three, Type.FLOAT),
]


def graphs() -> Iterator[fe.Graph]:
    """The same ones on every run, without end. The kinds take turns."""
    random = Random(0)
    for number in count():
        kind, dtype = KINDS[number % len(KINDS)]
        while True:
            outputs, products = kind(layer := Layer(random, dtype))
            if products <= MOST_PRODUCTS[dtype] and LEAST_ELEMENTS <= layer.largest <= MOST_ELEMENTS:
                break
        for output in outputs:
            output.set_output(True)
        yield layer.graph
