"""The members that tensors share with NumPy's arrays, attributes that are left out, and other libraries' types."""

import inspect
import random

import ml_dtypes
import numpy as np
import pytest
import torch

import frontend as fe
from frontend.ir.dtypes import TYPES, to_numpy
from tests.helpers import Net, assert_equal

NUMBERS = np.arange(120, dtype=np.float32).reshape(2, 3, 4, 5) % 17
CALLS = [
    lambda x: x.T,
    lambda x: x.mT,
    lambda x: x.reshape(6, -1),
    lambda x: x.reshape([120]),
    lambda x: x.sum(),
    lambda x: x.sum(()),
    lambda x: x.sum(1),
    lambda x: x.mean((0, -2)),
    lambda x: x.max(axis=-1, keepdims=True),
    lambda x: x.min(keepdims=True),
    lambda x: x[1, 2, 3].max(0),
    lambda x: x[::-1, -1, None, 3:0:-2],
    lambda x: x[0, :, [1, 3]],
    lambda x: (x == x.max(0))[1].sum(),
]


def test_they_mean_what_they_do_in_numpy(real_handle):
    net = Net()
    x = net.input(NUMBERS)
    assert (x.shape, x.ndim, x.dtype) == ((2, 3, 4, 5), 4, fe.DataType_t.FLOAT)
    for actual, call in zip(net.run(real_handle, *(call(x) for call in CALLS)), CALLS, strict=True):
        assert_equal(actual, np.atleast_1d(call(NUMBERS)))


def test_random_indices(cpu_handle):
    rng, net = random.Random(0), Net()
    x, bounds = net.input(NUMBERS), [None, None, *range(-6, 7)]

    def index():
        cut = slice(*rng.choices(bounds, k=2), rng.choice([None, 2, -1, -3]))
        return rng.choice(
            [cut, cut, slice(None), None, rng.randrange(-2, 2), np.int64(1), [1, -1], np.array([[0], [1]])]
        )

    keys = [[index() for _ in range(rng.randrange(1, 4))] for _ in range(150)]
    keys = [(*key[:gap], *[...] * rng.randrange(2), *key[gap:]) for key in keys for gap in [rng.randrange(3)]]
    for actual, key in zip(net.run(cpu_handle, *(x[key] for key in keys)), keys, strict=True):
        assert_equal(actual, NUMBERS[key], str(key))


@pytest.mark.parametrize("is_named", [True, False])
def test_they_follow_other_sizes(cpu_handle, is_named):
    graph = fe.Graph().set_io_data_type(np.float32).set_dynamic_shape_enabled(not is_named)
    X = graph.tensor(fe.Tensor_attributes(dim=(fe.Dim("n"), fe.Dim("s"), 2) if is_named else (4, 6, 2)))
    calls = [lambda x: x.sum(2), lambda x: x[2], lambda x: x[-1, None, ::-1], lambda x: x[:, -2].T]
    results = [call(X).set_output(True) for call in calls]
    for shape in [(4, 6, 2), (6, 4, 2), (3, 2, 2)]:
        found = graph.run({X: (x := NUMBERS.ravel()[: np.prod(shape)].reshape(shape))}, cpu_handle)
        for result, call in zip(results, calls, strict=True):
            assert_equal(found[result], call(x))
    with pytest.raises(fe.FrontendError, match="is an index out of range"):
        graph.run({X: np.ones((2, 4, 2), np.float32)})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x[2], r"index 2 is outside axis 0 of 'input0', which is \(2, 3\)"),
        (lambda x: x[:, [0, -4]], "index -4 is outside axis 1"),
        (lambda x: x[0, 0, 0], "3 indices for the 2 axes"),
        (lambda x: x[..., 0, ...], "only one `...`"),
        (lambda x: x[1.0], "an index is an integer, .* not this float"),
        (lambda x: x["a"], "not this str"),
        (lambda x: x[[[0], [0, 1]]], "not this list"),
        (lambda x: x[x > 0], "a mask cannot be an index"),
        (lambda x: x[[True, False]], "a mask cannot be an index"),
        (lambda x: x[::0], "its step is an integer other than 0"),
        (lambda x: x[: x[0]], "bounds are integers or named sizes"),
        (lambda x: x[x].dtype, "the indices are FLOAT"),
        (lambda x: x.sum(2), r"\(2, 3\) has no axis 2"),
        (lambda x: x.sum((0, -2)), "name one axis .* twice"),
        (lambda x: x.max(x), "takes an axis, a list of axes or None, not Tensor_attributes"),
        (lambda x: x.reshape(4, -1).shape, "no one size in place of -1"),
        (lambda x: x.reshape(1.5, 4), r"dim\[0\] cannot be 1.5"),
        (lambda x: x.permute(0).shape, "must name each of the 2 axes"),
        (lambda x: x[0].mT, "mT swaps the last two axes"),
        (lambda x: x.set_data_type(torch.complex64), "cannot be torch.complex64. A type is a DataType_t, or NumPy's"),
        (lambda x: x.set_data_type(np.uint16), "A type is a DataType_t"),
        (lambda x: x.set_data_type(None), "cannot be None"),
        (lambda x: x.set_data_type([]), "A type is a DataType_t"),
        (lambda x: x.set_data_type(np.floating), "A type is a DataType_t"),
        (lambda x: fe.Graph().tensor(fe.Tensor_attributes()).T, "'tensor_0' has no dimensions; call set_dim"),
        (lambda x: fe.Tensor_attributes(dim=(2, 2))[0], "is in no graph"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(fe.FrontendError, match=message) as caught:
        call(Net().random((2, 3)))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("dtype", TYPES)
def test_a_type_may_be_numpys_or_pytorchs(dtype):
    for given in (to_numpy(dtype), to_numpy(dtype).type, getattr(torch, TYPES[dtype].name), TYPES[dtype].name):
        graph = fe.Graph().set_io_data_type(given).set_intermediate_data_type(given).set_compute_data_type(given)
        x = graph.tensor(fe.Tensor_attributes(dim=(1,), data_type=given))
        graph.neg(x, compute_data_type=given)
        settings = vars(graph.declaration.attributes).values()
        found = [x.dtype, graph.declaration.nodes[0].attributes.compute_data_type, *list(settings)[1:4]]
        assert {*found, fe.Custom_kernel_attributes().add_output([1], given).outputs[0][1]} == {dtype}


def test_a_networks_types_may_be_numpys_or_pytorchs(cpu_handle):
    network = fe.Network(torch.bfloat16, cpu_handle).add_op("relu", "Relu", ["x"], ["y"]).freeze()
    network.set_input_shape("x", [1], np.dtype(np.float32))
    assert network.execute({"x": np.float32([1 + 2**-10])})["y"].tolist() == [1]


def test_attributes_may_be_left_out_unless_a_setting_has_no_default():
    methods = {name: inspect.signature(f).parameters for name, f in inspect.getmembers(fe.Graph, inspect.isfunction)}
    required = {name for name, p in methods.items() if name[0] != "_" and "attributes" in p and p["attributes"].default}
    assert required == set(
        "broadcast concatenate custom_kernel groupnorm groupnorm_backward pad reduction resample resample_backward "
        "reshape slice tensor topk transpose block_scale_quantize".split()
    )
    net = Net()
    graph, x, scale = net.graph, net.random((2, 2, 4, 4)), net.random((4,))
    for y in (graph.softmax(x), graph.sdpa(x, x, x)[0], graph.rmsnorm_backward(x, x, scale, None)[0]):
        assert y.shape == x.shape
    with pytest.raises(fe.FrontendError, match="softmax: expected a Softmax_attributes, not int"):
        graph.softmax(x, 0)


class LikeJax:
    """An array with NumPy's types. NumPy's own DLPack refuses some of those, in both directions."""

    device = "its device"

    def __init__(self, array, device=device):
        self.array, self.dtype, self.device = array, array.dtype, device
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    def __array__(self, dtype=None, copy=None):
        return self.array

    def __array_namespace__(self):
        return type("Library", (), {"asarray": LikeJax, "from_dlpack": lambda array: LikeJax(np.from_dlpack(array))})


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, np.float16])
def test_arrays_of_types_that_numpys_dlpack_lacks(real_handle, dtype):
    graph, x = fe.Graph(), LikeJax(np.array([1, 2, 3], dtype))
    X = graph.tensor_like(x)
    Y = (X + graph.constant(x)).set_data_type(x.dtype).set_output(True)
    y = graph.run({X: x}, real_handle)[Y]
    assert isinstance(y, LikeJax) and y.dtype == dtype and y.array.tolist() == [2, 4, 6]
