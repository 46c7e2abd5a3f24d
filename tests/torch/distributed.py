"""Trains a small model under DDP, FSDP2 and tensor parallelism in two gloo processes, and compares with one process.

`python -m tests.torch.distributed FOLDER` starts both. They meet through a file there, and talk on the loopback.
"""

import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo
from torch import distributed, multiprocessing, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from frontend.torch import assembly, backend, fallbacks
from tests.torch.conftest import close_to

RANKS, HIDDEN = 2, 10_000


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, HIDDEN), nn.Linear(HIDDEN, 8)

    def forward(self, x):
        return x + self.down(nn.functional.silu(self.up(self.norm(x))))


def compiled(function):
    return torch.compile(function, backend=backend)


def ddp(model, mesh):
    return compiled(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))  # several buckets cut the graph


def fsdp(model, mesh):
    for block in model:
        fully_shard(block, mesh=mesh)
    return compiled(fully_shard(model, mesh=mesh))


def tensor_parallel(model, mesh):
    return compiled(parallelize_module(model, mesh, {"*.up": ColwiseParallel(), "*.down": RowwiseParallel()}))


def trained(parallelized=None, mesh=None):
    """How two steps change the parameters. With data parallelism, each rank has its own part of the batch."""
    torch.manual_seed(0)
    model, batches = nn.Sequential(Block(), Block()).double(), torch.randn(2, RANKS, 5, 8).double()
    before = [x.detach().clone() for x in model.parameters()]
    run = parallelized(model, mesh) if parallelized else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=parallelized is fsdp)
    step = compiled(optimizer.step) if parallelized is fsdp else optimizer.step
    for x in batches[:, mesh.get_rank()] if parallelized in (ddp, fsdp) else batches:
        optimizer.zero_grad()
        run(x).square().mean().backward()
        step()
    after = [x.full_tensor() if isinstance(x, DTensor) else x for x in model.parameters()]
    return [new - old for new, old in zip(after, before, strict=True)]


def check(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = Path(folder, "store").as_uri()
    distributed.init_process_group("gloo", store, timedelta(seconds=120), RANKS, rank)
    mesh, expected, runs, new_run = init_device_mesh("cpu", (RANKS,)), trained(), [], assembly.Run
    assembly.Run = lambda *arguments: runs.append(new_run(*arguments)) or runs[-1]
    for parallelized in (ddp, fsdp, tensor_parallel):
        torch.compiler.reset()
        runs.clear()
        for got, wanted in zip(trained(parallelized, mesh), expected, strict=True):
            close_to(got, wanted, 1e-8)
        assert len(runs) > 2 and all(name.startswith("_c10d_functional.") for name in fallbacks()), fallbacks()
    distributed.destroy_process_group()


if __name__ == "__main__":
    multiprocessing.start_processes(check, (sys.argv[1],), RANKS, start_method="fork")  # so imports are shared
