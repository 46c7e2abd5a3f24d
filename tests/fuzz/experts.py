"""Adds grouped matmuls to a case. Their offsets may be out of order and out of range."""

import math
from itertools import pairwise

import numpy as np
import torch

import frontend as fe
from frontend import DataType_t as Type
from tests.fuzz.products import MATRICES, is_usual, multiplied


def grouped_matmul(case):
    side, experts = 2 * math.sqrt(case.elements), case.pick(1, 2, 3, 8)
    shape = case.extent(side, 0.7), case.extent(side, 0.3)
    x = case.operand(shape, lambda known: len(known.shape) == 2 and is_usual(case, known), layout=MATRICES)
    (rows, k), groups, kind = x.shape, experts * case.pick(1, 1, 2), case.pick("starts", "ends", "bounds")
    n = case.extent(max(1, 4 * case.elements / max(case.typical(groups, k), case.typical(rows))), 0.3)
    count, total = groups + (kind == "bounds"), case.actual(rows)
    given = case.numbers().integers(-1, total + 2, count)
    given = given if case.chance(0.2) else np.sort(given)
    offsets = case.input(given, case.pick(Type.INT32, Type.INT64), (count,)).tensor
    bounds = [0] * (kind == "ends") + list(given) + [total] * (kind == "starts")
    ranges = [slice(*pair) for pair in pairwise(np.maximum.accumulate(np.clip(bounds, 0, total)))]
    attributes = fe.Moe_grouped_matmul_attributes(offsets=kind)

    def forward(x, w):
        y = x.new_zeros(len(x), w.shape[2])
        for group, part in enumerate(ranges):
            y[part] = x[part] @ w[group % experts]
        return y

    if case.chance(0.6):
        w = case.shaped((experts, k, n), layout=MATRICES)
        y = case.graph.moe_grouped_matmul(x.tensor, w.tensor, offsets, None, None, attributes)
        return multiplied(case, y, forward, x, w)
    dy = case.shaped((rows, n), layout=MATRICES)
    dw = case.graph.moe_grouped_matmul_bwd(dy.tensor, x.tensor, offsets, attributes)
    multiplied(case, dw, lambda x, dy: torch.stack([x[part].T @ dy[part] for part in ranges]), x, dy)
