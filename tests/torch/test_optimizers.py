"""`torch.compile(optimizer.step)`, and the `_foreach_` operators."""

import pytest
import torch

from frontend.torch import explain, fallbacks

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script_method")
SHAPES = [(6, 8), (8,)]
OPTIMIZERS = {
    "sgd": ("SGD", {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True, "foreach": True}, False),
    "adam, default": ("Adam", {"weight_decay": 0.1}, False),
    "adam, capturable": ("Adam", {"foreach": True, "capturable": True, "amsgrad": True}, True),
    "adamw": ("AdamW", {"foreach": True}, False),
}


def trainer(kind, options, rate, device):
    torch.manual_seed(0)
    parameters = [torch.nn.Parameter(torch.randn(shape, device=device)) for shape in SHAPES]
    optimizer = getattr(torch.optim, kind)(parameters, lr=rate, **options)
    return parameters, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


def train(parameters, step, scheduler):
    for _ in range(5):
        for x in parameters:
            x.grad = torch.randn_like(x)
        step()
        scheduler.step()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_matches_eager_in_one_kernel_for_each_parameter(device, graphs, name):
    kind, options, has_tensor_rate = OPTIMIZERS[name]
    eager_options = {key: value for key, value in options.items() if key != "capturable"}  # which needs a GPU
    expected, optimizer, scheduler = trainer(kind, eager_options, 0.1, device)
    train(expected, optimizer.step, scheduler)

    actual, optimizer, scheduler = trainer(kind, options, torch.tensor(0.1) if has_tensor_rate else 0.1, device)
    addresses = [x.data_ptr() for x in actual]
    train(actual, torch.compile(optimizer.step, backend="frontend"), scheduler)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert [x.data_ptr() for x in actual] == addresses and fallbacks() == {}
    if kind != "SGD" or torch.__version__ >= "2.13":  # before that, Dynamo makes a constant of SGD's float rate
        assert len(graphs) <= 3, "a new learning rate must not compile again"

    (update,) = explain(optimizer.step, device="sm_90").passes
    assert sum(len(step.kernels) for step in update.steps) <= len(SHAPES) + 1  # one more updates the counters


def test_each_form_of_arguments(device):
    def function(xs, ys, number):
        return [
            torch._foreach_add(xs, number, alpha=2),
            torch._foreach_sub(xs, [1, 2]),
            torch._foreach_pow(2, xs),
            torch._foreach_maximum(xs, 0.5),
            torch._foreach_clamp_max(xs, ys),
            torch._foreach_addcdiv(xs, xs, ys, [0.5, 2]),
            torch._foreach_lerp(xs, ys, 0.3),
            torch._foreach_norm(xs, 1),
        ]

    xs, ys = ([torch.randn(shape, device=device) for shape in SHAPES] for _ in range(2))
    inputs = xs, ys, torch.tensor(3.0, device=device)
    torch.testing.assert_close(torch.compile(function, backend="frontend", fullgraph=True)(*inputs), function(*inputs))
    assert fallbacks() == {}
