"""A graph as a differentiable operator inside a PyTorch model, which torch.compile takes whole."""

import torch
import torch.nn.functional as F

import frontend as fe
import frontend.torch

WIDTH, HIDDEN = 32, 64


def gated_unit():
    graph = fe.Graph().set_io_data_type(torch.float32)
    X = graph.tensor(fe.Tensor_attributes(name="x", dim=(fe.Dim("rows", max=16), WIDTH)))
    W = graph.tensor(fe.Tensor_attributes(name="weight", dim=(2 * HIDDEN, WIDTH)))
    Both = graph.rmsnorm(X, None)[0] @ W.T
    (graph.swish(Both[:, :HIDDEN]) * Both[:, HIDDEN:]).set_output(True)
    return frontend.torch.function(graph)


def in_pytorch(x, weight):
    gate, up = (F.rms_norm(x, [WIDTH], eps=1e-5) @ weight.T).chunk(2, 1)
    return F.silu(gate) * up


class Model(torch.nn.Module):
    def __init__(self, unit):
        super().__init__()
        torch.manual_seed(0)
        self.unit, self.weight = unit, torch.nn.Parameter(torch.randn(2 * HIDDEN, WIDTH) / WIDTH**0.5)

    def forward(self, x):
        return self.unit(x, self.weight).square().mean()


def test_a_graph_in_a_model():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ours, theirs = Model(gated_unit()).to(device), Model(in_pytorch).to(device)
    compiled = torch.compile(ours, fullgraph=True, backend="frontend")  # or Inductor, or not compiled at all
    x = torch.randn(10, WIDTH, device=device)
    compiled(x).backward()
    theirs(x).backward()
    torch.testing.assert_close(ours.weight.grad, theirs.weight.grad, rtol=0, atol=1e-5)
