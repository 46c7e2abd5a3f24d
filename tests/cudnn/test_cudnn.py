"""Programs written for cudnn-frontend."""

import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import frontend as fe
import frontend.cudnn as cudnn
from frontend.cudnn.pointwise import Pointwise

HALF, FLOAT, A = cudnn.data_type.HALF, cudnn.data_type.FLOAT, [cudnn.heur_mode.A]
SAME = {"padding": [1, 1], "stride": [1, 1], "dilation": [1, 1]}


def image(*shape, dtype=torch.float16):
    return torch.randint(-2, 3, shape).to(dtype).contiguous(memory_format=torch.channels_last)


def new_graph(io=HALF, **settings):
    return cudnn.pygraph(io_data_type=io, intermediate_data_type=FLOAT, compute_data_type=FLOAT, **settings)


def allocated(tensor):
    dtype = cudnn.datatypes._cudnn_to_torch_data_type(tensor.get_data_type())
    return torch.empty_strided(tensor.get_dim(), tensor.get_stride(), dtype=dtype)


def run(graph, feeds, *outputs):
    for tensor in outputs:
        tensor.set_output(True)
    graph.build(A)
    results = {tensor: allocated(tensor) for tensor in outputs}
    graph.execute(feeds | results, torch.empty(graph.get_workspace_size(), dtype=torch.uint8))
    return list(results.values())


def declared(graph, *arrays):
    return {graph.tensor_like(array): array for array in arrays}


def assert_near(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=3e-3, atol=3e-3)


def test_the_stages_with_uids_and_addresses(device):
    handle, x, w = cudnn.create_handle(), image(2, 8, 6, 6).contiguous(), image(16, 8, 3, 3)
    graph = new_graph(handle=handle)
    X = graph.tensor(dim=x.size(), stride=x.stride(), data_type=x.dtype, uid=0)
    W = graph.tensor_like(w).set_uid(7)
    Y = graph.relu(input=graph.conv_fprop(image=X, weight=W, **SAME), name="act").set_output(True)
    assert graph.get_execution_plan_count() == 0
    assert [graph.validate(), graph.build_operation_graph(), graph.create_execution_plans(A)] == [None] * 3
    graph.check_support(), graph.build_plans()
    assert (Y.get_name(), Y.get_stride(), Y.get_data_type()) == ("act::OUT_0", [576, 1, 96, 16], HALF)

    y, workspace = allocated(Y), torch.empty(graph.get_workspace_size(), dtype=torch.uint8)
    pack = {0: x.data_ptr(), 7: w.view(torch.int16), Y.get_uid(): y, None: x, 99: x}
    graph.execute(pack, workspace.data_ptr(), handle=handle)
    assert_near(y, F.conv2d(x.double(), w.double(), padding=1).relu())
    cudnn.destroy_handle(handle)
    with pytest.raises(RuntimeError, match="was destroyed"):
        graph.execute(pack, workspace, handle)


def test_both_overloads_of_the_convolutions(device):
    graph, x, w, dy = new_graph(), image(2, 8, 6, 6), image(8, 8, 3, 3), image(2, 8, 6, 6)
    X, W, DY = feeds = declared(graph, x, w, dy)
    ones = [1, 1]
    outputs = [
        graph.conv_fprop(X, W, [2, 2], [0, 0], ones, ones),
        graph.conv_fprop(X, W, ones, ones, ones, cudnn.convolution_mode.CONVOLUTION),
        graph.conv_dgrad(loss=DY, filter=W, pre_padding=ones, post_padding=ones, stride=ones, dilation=ones),
        graph.conv_wgrad(X, DY, **SAME).set_dim(w.shape),
    ]
    x, w, dy = x.double(), w.double(), dy.double()
    expected = [F.conv2d(F.pad(x, [2, 0, 2, 0]), w), F.conv2d(x, w.flip(2, 3), padding=1)]
    expected += [F.conv_transpose2d(dy, w, padding=1), torch.nn.grad.conv2d_weight(x, w.shape, dy, padding=1)]
    for actual, wanted in zip(run(graph, feeds, *outputs), expected, strict=True):
        assert_near(actual, wanted)


POINTWISE = {
    "bias": torch.add,
    "scale": torch.mul,
    "add_square": lambda a, b: a + b * b,
    "mod": torch.fmod,
    "identity": lambda x: x,
    "swish": F.silu,
    "gelu_approx_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "leaky_relu": lambda x: F.leaky_relu(x, 0.25),
    "binary_select": lambda a, b, mask: a.where(mask != 0, b),
    "gen_index": lambda x: torch.arange(8).expand_as(x),
    **{f"cmp_{ours}": getattr(torch, ours.replace("neq", "ne")) for ours in ("eq", "neq", "gt", "ge", "lt", "le")},
}


def test_all_54_pointwise_methods(device):
    methods = [name for name in vars(Pointwise) if not name.startswith("_")]
    assert len(methods) == 54
    for names in (methods[start : start + 9] for start in range(0, 54, 9)):
        graph, arrays = new_graph(FLOAT), [torch.rand(2, 8) + 0.25, torch.rand(2, 8) + 0.5, torch.rand(2, 8).round()]
        feeds, outputs, expected = declared(graph, *arrays), [], []
        for name in names:
            parameters = inspect.signature(getattr(graph, name)).parameters.values()
            given = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
            numbers = {key: number for key, number in (("negative_slope", 0.25), ("axis", 1)) if key in given}
            operands = dict(zip([key for key in given if key not in numbers], feeds, strict=False))
            outputs.append(getattr(graph, name)(**operands, **numbers))
            forward = name.removesuffix("_backward")
            function = POINTWISE.get(forward) or getattr(torch, forward, None) or getattr(F, forward)
            if forward == name:
                expected.append(function(*arrays[: len(operands)]))
            else:
                expected.append(torch.func.vjp(function, arrays[1])[1](arrays[0])[0])
        for actual, wanted in zip(run(graph, feeds, *outputs), expected, strict=True):
            assert_near(actual, wanted)


def test_a_boolean_compute_type_still_compares_floats(device):
    graph, a, b = new_graph(), torch.tensor([0.25, 0.125]), torch.tensor([0.125, 0.25])
    feeds = declared(graph, a, b)
    greater = graph.cmp_gt(*feeds, compute_data_type=cudnn.data_type.BOOLEAN).set_data_type(torch.bool)
    assert run(graph, feeds, greater)[0].tolist() == [True, False]


def test_views_and_reductions_get_cudnns_strides(device):
    graph, x = new_graph(FLOAT), torch.randn(2, 4, 6)
    (X,) = feeds = declared(graph, x)
    outputs = [
        graph.slice(X, [slice(None), slice(1, 3), slice(0, 6, 2)]),
        graph.transpose(X, [2, 0, 1]),
        graph.reshape(X).set_dim([2, 3, 8]),
        graph.concatenate([X, X], 1),
        graph.reduction(X, cudnn.reduction_mode.AMAX).set_dim([1, 4, 6]),
    ]
    expected = [x[:, 1:3, ::2], x.permute(2, 0, 1), x.view(2, 3, 8), torch.cat([x, x], 1), x.abs().amax(0, True)]
    for actual, wanted in zip(run(graph, feeds, *outputs), expected, strict=True):
        assert_near(actual, wanted)
    assert [y.get_stride() for y in outputs] == [[24, 6, 2], [1, 24, 6], [24, 1, 3], [48, 6, 1], [24, 1, 4]]


def test_what_cudnn_lacks(device):
    graph, x, indices = new_graph(), image(2, 4, 6, 6), torch.tensor([3, 0, 0])
    scale, bias, epsilon = image(1, 4, 1, 1), image(1, 4, 1, 1), torch.full((1, 1, 1, 1), 1e-3, device="cpu")
    X, Indices, *parameters = feeds = declared(graph, x, indices, scale, bias, epsilon)
    pooled, index = graph.resample(X, cudnn.resample_mode.MAXPOOL, [2, 2], [2, 2], [0, 0], [0, 0], generate_index=True)
    normalized, mean, _ = graph.groupnorm(cudnn.norm_forward_phase.INFERENCE, X, *parameters, groups=2)
    *results, positions = run(graph, feeds, pooled, graph.gather(X, Indices, 1), graph.softmax(X, 1), normalized, index)
    x, affine = x.double(), (scale.double().flatten(), bias.double().flatten())
    expected = [F.max_pool2d(x, 2), x[:, indices], x.softmax(1), F.group_norm(x, 2, *affine, 1e-3)]
    for actual, wanted in zip(results, expected, strict=True):
        assert_near(actual, wanted)
    assert mean is None and positions.dtype == torch.int32 and positions.max() == 3


def test_an_output_may_be_given_an_inputs_memory(device):
    graph, x = new_graph(FLOAT), torch.arange(64 * 64.0).view(64, 64)
    X = graph.tensor_like(x)
    Y = graph.add(graph.transpose(X, [1, 0]), X).set_output(True)
    graph.build(A)
    expected = x + x.T
    graph.execute({X: x, Y: x}, torch.empty(graph.get_workspace_size(), dtype=torch.uint8))
    assert_near(x, expected)


def test_attention_with_a_score_mod_a_block_mask_and_a_scale_on_the_host(device):
    graph, q = new_graph(), torch.randn(1, 2, 300, 16).half()
    mask = torch.tensor([0b001, 0b110, 0b101], dtype=torch.uint8).expand(1, 2, 3)[..., None].contiguous()
    Q, Mask = feeds = declared(graph, q, mask)
    scale = graph.tensor([1, 1, 1, 1], [1, 1, 1, 1], FLOAT, is_pass_by_value=True)
    o, stats = graph.sdpa(Q, Q, Q, True, scale, block_mask=Mask, score_mod=lambda g, scores: g.tanh(input=scores))
    (result,) = run(graph, feeds | {scale: torch.tensor([0.25], device="cpu")}, o)
    blocks = torch.tensor([[1, 0, 0], [0, 1, 1], [1, 0, 1]]).kron(torch.ones(128, 128))[:300, :300]
    assert_near(result, (q.double() @ q.double().mT / 4).tanh().where(blocks > 0, -torch.inf).softmax(3) @ q.double())
    assert stats is None


def product(**settings):
    graph, a, b = new_graph(**settings), image(1, 1, 24, 32)[0], image(1, 1, 32, 16)[0]
    feeds = declared(graph, a, b)
    return graph, feeds, graph.matmul(*feeds).set_output(True), a.double() @ b.double()


def test_plans_by_knob_and_by_index(device):
    graph, feeds, C, expected = product()
    graph.build()
    for engine in range(graph.get_engine_count()):
        (knob,) = graph.get_knobs_for_engine(engine)
        graph.create_execution_plan(engine, {knob.type: knob.max_value})
    with pytest.raises(RuntimeError, match="only KERNEL_CFG"):
        graph.create_execution_plan(0, {cudnn.knob_type.TILE_M: 1})
    assert graph.get_execution_plan_count() == graph.get_engine_count()
    graph.build_plans(cudnn.build_plan_policy.ALL)
    for index in range(graph.get_execution_plan_count()):
        c, size = allocated(C).zero_(), graph.get_workspace_size_plan_at_index(index)
        graph.execute_plan_at_index(feeds | {C: c}, torch.empty(size, dtype=torch.uint8), index)
        assert_near(c, expected)


def test_tf32_is_allowed_unless_tensor_cores_are_deselected():
    properties = cudnn.create_device_properties('{"architecture": 80, "sms": 108, "shared_bytes": 166912}')
    graph = new_graph(FLOAT, device_property=properties)
    X = graph.tensor([1, 512, 512], [512 * 512, 512, 1])
    graph.matmul(X, X).set_output(True)
    graph.create_execution_plans([cudnn.heur_mode.FALLBACK])
    assert "mma" in graph.get_plan_name_at_index(0)
    graph.deselect_numeric_notes([cudnn.numerical_note.TENSOR_CORE])
    assert "fma" in graph.get_plan_name_at_index(0)


@pytest.mark.parametrize("form", ["serialize", "__repr__"])
def test_a_saved_graph_takes_the_originals_tensors(device, form):
    graph, feeds, C, expected = product()
    graph.build(A)
    copy, c = cudnn.pygraph(), allocated(C)
    copy.deserialize(cudnn.create_handle(), getattr(graph, form)())
    copy.build(A)
    copy.execute(feeds | {C: c}, torch.empty(copy.get_workspace_size(), dtype=torch.uint8))
    assert_near(c, expected)
    assert json.loads(repr(copy.query_tensor_attributes_of_uid(C.get_uid())))["dim"] == [1, 24, 16]


def test_execute_honours_overrides(device):
    graph, feeds, C, _ = product(kernel_cache=cudnn.create_kernel_cache())
    graph.build(A)
    (X, W), (_, b), a, c = feeds, feeds.values(), image(1, 1, 99, 32)[0], torch.zeros(1, 99, 16).half()
    overrides = {"override_uids": [X.get_uid()], "override_shapes": [a.shape], "override_strides": [a.stride()]}
    graph.execute({X: a, W: b, C: c}, torch.empty(graph.get_workspace_size(), dtype=torch.uint8), **overrides)
    assert_near(c, a.double() @ b.double())


def test_jit_and_graph_cache(device):
    @cudnn.jit(heur_modes=cudnn.heur_mode.A)
    @cudnn.graph_cache(key_fn=lambda handle, x: x.shape, maxsize=1)
    def negation(handle, x):
        with cudnn.graph(handle) as (graph, _):
            X = graph.tensor_like(x)
            return graph, [X, graph.neg(X).set_output(True)]

    handle, x, y = cudnn.create_handle(), torch.ones(8).half(), torch.zeros(8).half()
    graph, uids = negation(handle, x)
    graph.execute(dict(zip(uids, (x, y), strict=True)), 0, handle)
    assert (y == -1).all() and negation(handle, x)[0] is graph
    negation(handle, x[:4])
    assert negation(handle, x)[0] is not graph


def test_the_graph_wrapper(device):
    x, w, handle = image(2, 8, 6, 6), image(8, 8, 3, 3), cudnn.create_handle()
    with cudnn.Graph(handle=handle, io_data_type=torch.float16, inputs=["conv::image", w], outputs=["out"]) as graph:
        graph.relu(graph.conv_fprop(image=x, weight=w, name="conv", **SAME)).set_output(True).set_name("out")
    expected = F.conv2d(x.double(), w.double(), padding=1).relu()
    assert_near(graph(x, w), expected)
    assert_near(graph({"conv::image": x, "conv::weight": w})["relu.0::OUT_0"], expected)
    with pytest.raises(RuntimeError, match="builds and runs by itself"):
        graph.build_plans()
    with pytest.raises(ValueError, match="listed neither"):
        graph.set_io_tuples([x], ["out"])


@pytest.mark.parametrize("name", ["sdpa_mxfp8", "gdn", "mamba2_bwd"])
def test_what_we_lack_is_refused_by_name(name):
    with pytest.raises(cudnn.cudnnGraphNotSupportedError, match=name):
        getattr(new_graph(), name)(None)


def test_errors_have_cudnns_types(device):
    graph, feeds, C, _ = product()
    with pytest.raises(RuntimeError, match="there is no plan 0"):
        graph.check_support()
    with pytest.raises(cudnn.cudnnGraphNotSupportedError, match="FP8_E5M3"):
        C.set_data_type(cudnn.data_type.FP8_E5M3)
    graph.build(A)
    with pytest.raises(ValueError, match="missing a buffer"):
        graph.execute(feeds, 0)
    assert "missing a buffer" in cudnn.get_last_error_string()


def test_an_unchanged_program_and_its_children_get_us(tmp_path):
    check = "import cudnn.datatypes; from cudnn.wrapper import Graph; print(Graph is cudnn.Graph and cudnn.__name__)"
    program = (
        f"{check}\nimport subprocess, sys\nsubprocess.run([sys.executable, '-c', {check!r}])\nsys.exit(sys.argv[1])"
    )
    (tmp_path / "program.py").write_text(program)
    environment = os.environ | {"PYTHONPATH": str(Path(fe.__file__).parent.parent)}
    for arguments in (["program.py"], ["-m", "program"]):
        command = [sys.executable, "-m", "frontend.cudnn", *arguments, "done"]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert (result.stdout.split(), result.stderr, result.returncode) == (["frontend.cudnn"] * 2, "done\n", 1)
    assert sys.modules.get("cudnn") is not cudnn


def test_install_does_not_replace_a_cudnn_that_is_in_use(monkeypatch):
    monkeypatch.setitem(sys.modules, "cudnn", json)
    with pytest.raises(RuntimeError, match="already imported"):
        cudnn.install()
