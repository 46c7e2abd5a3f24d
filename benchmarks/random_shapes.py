"""Convolutions and matmuls of random sizes, odd ones among them."""

import random
from math import prod

from benchmarks.problem import Workload

SEEDS, COUNT = {"odd": 22, "random": 25}, 20  # by family. The kernels were tuned on the first, but not the second
LEAST_FLOPS, MOST_FLOPS = 1e8, 1e11
EPILOGUES = [[], ["bias"], ["bias", "relu"], ["bias", "gelu"], ["bias", "residual", "relu"]]


def random_workloads() -> list[Workload]:
    return [row | {"family": family} for family, seed in SEEDS.items() for row in drawn(seed, COUNT)]


def drawn(seed: int, count: int) -> list[Workload]:
    rng, rows = random.Random(seed), list[Workload]()
    while len(rows) < count:
        op = ["conv_fprop", "matmul", "conv_dgrad", "conv_fprop", "conv_wgrad"][len(rows) % 5]
        row, flops = matmul(rng) if op == "matmul" else convolution(rng)
        epilogue = rng.choice(EPILOGUES) if op in ("conv_fprop", "matmul") else []
        if LEAST_FLOPS < flops < MOST_FLOPS:
            common = {"op": op, "dtype": rng.choice(["float16", "bfloat16"]), "epilogue": epilogue}
            rows.append(row | common | {"name": " ".join([op.removeprefix("conv_"), row["name"], *epilogue])})
    return rows


def size(rng: random.Random, least: int, most: int, multiple: int = 1) -> int:
    """Evenly spread on a logarithmic scale."""
    return multiple * round(least * (most / least) ** rng.random() / multiple)


def convolution(rng: random.Random) -> tuple[Workload, float]:
    window, stride = rng.choice([1, 1, 3, 3, 3, 5]), rng.choice([1, 1, 1, 2])
    x = [size(rng, 1, 128), size(rng, 16, 1024, 8), size(rng, 7, 160), size(rng, 7, 160)]
    w = [size(rng, 16, 1024, 8), x[1], window, window]
    name = f"{'x'.join(map(str, x))} to {w[0]}, {window}x{window}/{stride}"
    geometry = {"stride": [stride] * 2, "padding": [window // 2] * 2, "dilation": [1, 1]}
    flops = 2 * prod(x) * w[0] * (window / stride) ** 2
    return {"name": name, "layout": "channels_last", "x": x, "w": w, **geometry}, flops


def matmul(rng: random.Random) -> tuple[Workload, float]:
    m, n, k = size(rng, 8, 20000), size(rng, 64, 8192, 8), size(rng, 64, 8192, 8)
    layout = rng.choice(["row_major", "column_major"])
    return {"name": f"{m}x{n}x{k}", "batch": 1, "m": m, "n": n, "k": k, "b_layout": layout}, 2 * m * n * k
