"""BERT through ONNX against BERT through our torch.compile back end: `python -m benchmarks.onnx_bert`."""

import copy
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import product

import torch
import typer
from torch import Tensor, nn

import frontend as fe
from benchmarks import options, ours, records
from benchmarks.timing import count_launches, microseconds
from frontend.onnx import load
from frontend.torch import backend

SHAPES, SMALL_SHAPES = [(1, 128), (32, 384)], [(2, 12)]  # batch and length
SMALL = dict(hidden_size=32, num_attention_heads=2, num_hidden_layers=1, intermediate_size=32, vocab_size=99)
NAMES, CALLS, TOLERANCE = ["ids", "mask"], 21, 0.01

Step = Callable[[Tensor, Tensor], Tensor]
Contender = Callable[[tuple[int, int], bool], Step]  # takes a shape, and whether the plan may be for that alone


class Bert(nn.Module):
    def __init__(self, **settings: int) -> None:
        from transformers import BertConfig, BertModel

        super().__init__()
        self.model = BertModel(BertConfig(**settings), add_pooling_layer=False)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.model(ids, attention_mask=mask).last_hidden_state


def padded_batch(model: Bert, batch: int, length: int, device: str) -> list[Tensor]:
    mask = torch.arange(length) < torch.randint(length // 8, length, (batch, 1))
    return [torch.randint(model.model.config.vocab_size, (batch, length)).to(device), mask.long().to(device)]


def through_onnx(opset: int | None, model: Bert, device: str) -> Contender:
    """One export serves every shape."""
    axes, example = dict(enumerate(map(torch.export.Dim, ("batch", "length")))), padded_batch(model, 2, 8, "cpu")
    with warnings.catch_warnings(action="ignore"):
        exported = torch.onnx.export(
            model, tuple(example), input_names=NAMES, dynamic_shapes=[axes] * 2, opset_version=opset, verbose=False
        )
    network = load(exported.model_proto, fe.DataType_t.HALF, fe.create_handle(device))

    def step_for(shape: tuple[int, int], is_exact: bool) -> Step:
        for name in NAMES:
            network.set_input_shape(name, shape)
        network.optimize(is_exact)
        return lambda *inputs: next(iter(network.execute(dict(zip(NAMES, inputs, strict=True))).values()))

    return step_for


def through_torch(model: Bert, device: str) -> Contender:
    own = copy.deepcopy(model).to(device, torch.float16)

    def step_for(shape: tuple[int, int], is_exact: bool) -> Step:
        torch.compiler.reset()
        return torch.compile(own, backend=backend, dynamic=not is_exact)

    return step_for


CONTENDERS = {"torch": through_torch, "onnx": partial(through_onnx, None), "onnx23": partial(through_onnx, 23)}


def checked(step: Step, inputs: list[Tensor], expected: Tensor) -> dict[str, str]:
    if not (error := float((step(*inputs) - expected).norm() / expected.norm())) < TOLERANCE:
        raise AssertionError(f"the relative error is {error:.3g}, but may be {TOLERANCE}")
    return {"Error": f"{error:.1e}"}


def timed(step: Step, inputs: list[Tensor]) -> dict[str, str]:
    seconds = []
    for _ in range(CALLS):
        start = time.perf_counter()
        float(step(*inputs)[0, 0, 0])  # waits for the stream
        seconds.append(time.perf_counter() - start)
    row = {"With the host (us)": f"{1e6 * statistics.median(seconds):,.0f}"}
    if inputs[0].is_cuda:
        row["Kernels alone (us)"] = f"{microseconds(step, [inputs], calls=2):,.0f}"
        row["Launches"] = str(count_launches(step, inputs))
    return row


@torch.no_grad()
def main(
    results: options.Kept = None,
    device: options.Device = "cuda",
    small: options.Small = False,
    peers: options.Names = "",
) -> None:
    """Check BERT-base in fp16 on padded batches against float32, then time it."""
    torch.manual_seed(0)
    if device == "cuda":
        ours.start()
    model, table = Bert(**SMALL if small else {}).eval(), []
    contenders = {name: CONTENDERS[name](model, device) for name in options.chosen(peers, CONTENDERS)}
    for shape in SMALL_SHAPES if small else SHAPES:
        expected = model.to(device)(*(inputs := padded_batch(model, *shape, device)))
        for (sizes, is_exact), (name, step_for) in product(
            {"dynamic": False, "exact": True}.items(), contenders.items()
        ):
            error = checked(step := step_for(shape, is_exact), inputs, expected)
            row = {"Shape": "{} x {}".format(*shape), "Sizes": sizes, "Contender": name}
            table.append(row | timed(step, inputs) | error)
    records.show("onnx bert", {"machine": records.machine(device), "tables": [table]}, results)


if __name__ == "__main__":
    typer.run(main)
