"""Adds pointwise nodes, random numbers and custom kernels to a case."""

import math

import torch
import torch.nn.functional as F

import frontend as fe
from frontend import DataType_t as Type
from frontend.ir.sizes import is_fixed
from tests.fuzz.bounds import FLOATS, Bound, monotone
from tests.fuzz.case import Known
from tests.helpers import configure


def relu(x, relu_lower_clip=0.0, relu_upper_clip=math.inf, relu_lower_clip_slope=0.0):
    below = relu_lower_clip + (relu_lower_clip_slope * (x - relu_lower_clip) if relu_lower_clip_slope else 0)
    return torch.where(x <= relu_lower_clip, below, x).clamp(max=relu_upper_clip)


def relu_backward(dy, x, relu_lower_clip=0.0, relu_upper_clip=math.inf, relu_lower_clip_slope=0.0):
    return torch.where(x <= relu_lower_clip, dy * relu_lower_clip_slope, dy.where(x < relu_upper_clip, 0))


def gradient(forward):
    def backward(dy, x, **parameters):
        dy, x = torch.broadcast_tensors(dy, x)
        return torch.autograd.grad(forward(x := x.clone().requires_grad_(), **parameters), x, dy)[0]

    return backward


ACTIVATIONS = {
    "TANH": torch.tanh,
    "SIGMOID": torch.sigmoid,
    "ELU": lambda x, elu_alpha=1.0: F.elu(x, elu_alpha),
    "GELU": F.gelu,
    "GELU_APPROX_TANH": lambda x: F.gelu(x, approximate="tanh"),
    "SOFTPLUS": lambda x, softplus_beta=1.0: F.softplus(x, softplus_beta, threshold=100),
    "SWISH": lambda x, swish_beta=1.0: x * torch.sigmoid(swish_beta * x),
}
# Each mode's number of operands and its meaning. The first table's are also defined on integers, and round only once.
EXACT = {
    "IDENTITY": (1, torch.clone),
    **{name: (1, getattr(torch, name.lower())) for name in ("NEG", "ABS", "CEIL", "FLOOR", "LOGICAL_NOT")},
    **{name: (2, getattr(torch, name.lower())) for name in ("ADD", "SUB", "MUL", "DIV", "LOGICAL_AND", "LOGICAL_OR")},
    **{f"CMP_{name}": (2, getattr(torch, name.lower())) for name in ("EQ", "GT", "GE", "LT", "LE")},
    "CMP_NEQ": (2, torch.ne),
    **{name: (1, getattr(torch, name.lower())) for name in ("ROUND", "TRUNC")},
    "SIGN": (1, lambda x: x.sign().where(x == x, x)),
    "MOD": (2, torch.fmod),
    "FLOOR_DIV": (2, torch.floor_divide),
    "REMAINDER": (2, torch.remainder),
    "MAX": (2, torch.maximum),
    "MIN": (2, torch.minimum),
    "BINARY_SELECT": (3, lambda a, b, mask: a.where(mask != 0, b)),
    "RELU_FWD": (1, relu),
    "RELU_BWD": (2, relu_backward),
    "ADD_SQUARE": (2, lambda a, b: a + b * b),
}
INEXACT = {
    **{name: (1, getattr(torch, name.lower())) for name in "RECIPROCAL SQRT RSQRT EXP EXP2 LOG LOG2 LOG10".split()},
    **{name: (1, getattr(torch, name.lower())) for name in "SIN COS TAN ASIN ACOS ATAN ERF".split()},
    **{name: (1, getattr(torch, name.lower())) for name in "SINH COSH ASINH ACOSH ATANH".split()},
    "ATAN2": (2, torch.atan2),
    "POW": (2, torch.pow),
    **{f"{name}_FWD": (1, function) for name, function in ACTIVATIONS.items()},
    **{f"{name}_BWD": (2, gradient(function)) for name, function in ACTIVATIONS.items()},
}
WRAPS = 2.0**31  # An integer power this large may wrap around, which float64 does not model.
ON_INTEGERS = {
    "DIV": lambda a, b: (a / b).trunc().where(b != 0, 0),
    "MOD": lambda a, b: a.fmod(b).where(b != 0, 0),
    "FLOOR_DIV": lambda a, b: a.floor_divide(b).where(b != 0, 0),
    "REMAINDER": lambda a, b: a.remainder(b).where(b != 0, 0),
    "POW": lambda a, b: a.pow(b).round().clamp(-WRAPS, WRAPS).where((b >= 0) | (a.abs() == 1), 0),
}
COMMON = ("ADD", "ADD", "SUB", "MUL", "MAX", "RELU_FWD", "IDENTITY")
MONOTONE = {*COMMON, "MIN", "NEG", "CEIL", "FLOOR", "CMP_GT", "CMP_LE", "EXP", "ERF", "TANH_FWD", "SIGMOID_FWD"}
PARAMETERS = {
    "RELU": {"relu_lower_clip": (-1.0, 1.0), "relu_upper_clip": (1.0, 6.0), "relu_lower_clip_slope": (0.5, 2.0)},
    "ELU": {"elu_alpha": (0.5, 2.0)},
    "SOFTPLUS": {"softplus_beta": (0.5, 2.0)},
    "SWISH": {"swish_beta": (0.5, 1.702)},
}


def pointwise(case):
    mode = case.pick(*case.pick(COMMON, COMMON, EXACT, INEXACT))
    arity, function = (EXACT | INEXACT)[mode]
    options = PARAMETERS.get(mode.rpartition("_")[0], {})
    parameters = {name: case.pick(*values) for name, values in options.items() if case.chance(0.3)}
    # PyTorch's gradients and GELU have no one meaning at infinity.
    needs = {"exact": mode not in MONOTONE, "finite": mode.endswith("_BWD") or mode.startswith("GELU")}
    operands = [first := case.operand(**needs)]
    operands += [_companion(case, first, needs) for _ in range(arity - 1)]
    case.rng.shuffle(operands)

    has_fraction = not all(number.is_integer() for number in parameters.values())
    is_floating = has_fraction or (mode in INEXACT and mode not in ON_INTEGERS)
    arithmetic, epsilon, *bounds = case.computing(*operands, is_floating=is_floating)
    function = function if arithmetic in FLOATS else ON_INTEGERS.get(mode, function)
    bound = monotone(lambda *values: function(*values, **parameters), *bounds)
    if mode == "POW" and arithmetic not in FLOATS:
        bound = bound.widened(torch.where(bound.size < WRAPS, 0, math.inf))
    rounds_twice = mode in ("ADD_SQUARE", "FLOOR_DIV") or "relu_lower_clip_slope" in parameters
    if mode in INEXACT or (rounds_twice and not all(operand.is_whole for operand in bounds)):
        bound = bound.widened(8 * epsilon * (bound.size + math.prod(1 + operand.size for operand in bounds)))
    attributes = configure(fe.Pointwise_attributes(), mode=fe.PointwiseMode_t[mode], **parameters)
    is_test = mode.startswith(("CMP", "LOGICAL")) and case.chance(0.7)
    y = case.graph.pointwise(*(operand.tensor for operand in operands), attributes)
    case.result(y, bound, arithmetic, Type.BOOLEAN if is_test else None)


def _companion(case, first, needs):
    """A Python number, a named size, or a tensor that broadcasts with the first."""
    if case.chance(0.15):
        number = case.pick(-1, 2, 3, 0.5, -1.5, *(n % 7 for n in case.named.dims.values()))
        dtype = {int: Type.INT32, float: Type.FLOAT}.get(type(number), Type.INT64)
        return Known(number, dtype, Bound.around(torch.tensor([case.actual(number)])))

    def fits(known):
        sizes = zip(known.shape[::-1], first.shape[::-1], strict=False)
        is_within = len(known.shape) <= len(first.shape) and all(a in (1, b) for a, b in sizes)
        return is_within and (known is not first or case.chance(0.2))

    shape = case.broadcastable(first.shape)
    if case.chance(0.15) and case.typical(*first.shape) * 9 <= case.elements:
        shape = (*shape[:-1], 9 if first.shape[-1] == 1 else shape[-1])
    return case.operand(shape, fits, **needs)


def gen_index(case):
    x = case.operand()
    axis, shape = case.rng.randrange(len(x.shape)), x.bound.value.shape
    positions = torch.arange(shape[axis]).view(shape[axis], *[1] * (len(shape) - axis - 1)).expand(shape)
    x.is_read = False
    case.result(case.graph.gen_index(x.tensor, axis), Bound.around(positions), Type.INT32)


def rng(case):
    """PyTorch has another generator, so here the CPU back end is the reference."""
    distribution, numbers = case.pick("UNIFORM", "NORMAL", "BERNOULLI"), (case.rng.randrange(2**40), case.pick(0, 5))
    attributes = fe.Rng_attributes(distribution=fe.RngDistribution_t[distribution], bernoulli_probability=0.25)
    attributes.set_dim(case.actual(shape := case.shape())).set_compute_data_type(Type.FLOAT)
    reference = (graph := fe.Graph()).rng(*numbers, attributes).set_output(True).set_data_type(Type.FLOAT)
    expected = torch.tensor(graph.run({}, fe.create_handle("cpu"))[reference])
    y = case.graph.rng(
        *(case.input([number], Type.INT64, (1,)).tensor for number in numbers), attributes.set_dim(shape)
    )
    case.result(y, Bound.around(expected, 1e-5 if distribution == "NORMAL" else 0), Type.FLOAT)


DOUBLING = """
__global__ void doubled(const float* x, float* y) {
  for (int i = threadIdx.x; i < COUNT; i += blockDim.x) y[blockIdx.x * COUNT + i] = 2 * x[blockIdx.x * COUNT + i];
}
"""


def custom_kernel(case):
    x = case.operand(fits=lambda known: known.dtype is Type.FLOAT, dtype=Type.FLOAT)
    count = math.prod(size for size in x.shape if is_fixed(size))  # for each block
    attributes = fe.Custom_kernel_attributes().add_output(x.shape, Type.FLOAT)
    attributes.set_launch([math.prod(x.shape) // count], [128])
    attributes.set_source(DOUBLING.replace("COUNT", str(count)), "doubled").set_reference(lambda x: 2 * x)
    y = case.graph.custom_kernel([x.tensor], attributes)[0] if case.runs_cuda else x.tensor * 2
    case.result(y, monotone(lambda x: 2 * x, x.bound), Type.FLOAT, Type.FLOAT)
