"""What cudnn-frontend 1.35 adds to 1.23."""

import copy
import math

import numpy as np
import pytest
import torch

import frontend.cudnn as cudnn

from .test_clients import Proxy, traced
from .test_cudnn import FLOAT, HALF, SAME, allocated, assert_near, declared, image, new_graph, product, run

TRAINING = cudnn.norm_forward_phase.TRAINING
HOPPER = '{"architecture": 90, "sms": 132, "shared_bytes": 232448}'


class HasOnlyInt:
    def __init__(self, value):
        self.value = value

    def __int__(self):
        return self.value


def every_kind_of_integer(n):
    """A graph with an integer wherever one can be given."""

    def each(*numbers):
        return [n(number) for number in numbers]

    graph = new_graph(is_override_shape_enabled=True)
    x = graph.tensor(each(2, 4, 8, 8), each(256, 64, 8, 1), uid=n(7), alignment_value=n(2)).set_alignment(n(8))
    w = graph.tensor(each(4, 4, 3, 3), each(36, 9, 3, 1)).set_uid(n(9)).set_vector_count_and_dimension(n(1), n(-1))
    table = graph.tensor(each(2, 1, 1, 1), data_type=cudnn.data_type.INT32)
    freqs, ones = graph.tensor(each(8, 1, 1, 4), data_type=FLOAT), each(1, 1)
    bounds = dict(diagonal_band_left_bound=n(3), diagonal_band_right_bound=n(1), paged_attention_max_seq_len_kv=n(8))
    outputs = [
        graph.conv_fprop(x, w, ones, ones, ones),
        graph.conv_dgrad(
            x, w, pre_padding=ones, post_padding=ones, stride=ones, dilation=ones, out_dims=each(2, 4, 8, 8)
        ),
        graph.reshape(x).set_dim(each(8, 64)).set_stride(each(64, 1)),
        graph.slice(x, [slice(n(1), None), slice(None, n(3), n(2))]),
        graph.transpose(x, each(1, 0, 2, 3)),
        graph.concatenate([x, x], n(1), n(0)),
        graph.gen_index(x, n(2)),
        graph.softmax(x, n(3)),
        graph.rope(x, freqs, rope_dim=n(4)),
        graph.groupnorm(TRAINING, x, None, None, None, n(2))[0],
        graph.resample(x, cudnn.resample_mode.MAXPOOL, each(2, 2), each(2, 2), each(0, 0), each(0, 0))[0],
        graph.sdpa(x, x, x, True, paged_attention_k_table=table, paged_attention_v_table=table, **bounds)[0],
        graph.sdpa(x, x, x, True, sliding_window_length=n(3), max_total_seq_len_q=n(9))[0],
    ]
    for output in outputs:
        output.set_output(True)
    return graph


@pytest.mark.parametrize("kind", [Proxy, HasOnlyInt, np.int32, np.array, torch.tensor])
def test_a_declaration_takes_whatever_converts_to_an_integer(kind):
    assert every_kind_of_integer(kind).key() == every_kind_of_integer(int).key()


def test_so_do_the_stages_and_execute(device):
    handle, x, y = cudnn.create_handle(), torch.arange(6.0), torch.zeros(6)
    cudnn.set_stream(handle, Proxy(0))
    graph = new_graph(FLOAT, handle=handle, is_override_shape_enabled=True)
    graph.neg(graph.tensor([4], uid=5)).set_output(True).set_uid(6)
    graph.deselect_workspace_greater_than(Proxy(2**20)).build()
    (knob,) = graph.get_knobs_for_engine(Proxy(0))
    graph.create_execution_plan(Proxy(0), {knob.type: Proxy(0)}).build_plan_at_index(Proxy(0))
    pack = {Proxy(5): np.uint64(x.data_ptr()), np.int64(6): Proxy(y.data_ptr())}
    graph.execute_plan_at_index(pack, None, Proxy(0), handle, np.array([5]), [traced([6])], np.array([[1]]))
    assert torch.equal(y, -x) and graph.query_tensor_attributes_of_uid(Proxy(5)).dim == [4]


@pytest.mark.parametrize("wrong", [2.0, "2", None])
def test_what_is_no_integer_is_refused(wrong):
    graph = new_graph()
    with pytest.raises(TypeError, match="expected an integer"):
        graph.tensor([wrong], [1])
    with pytest.raises(TypeError, match="argument 'permutation'"):
        graph.transpose(graph.tensor([2]), [wrong])


def test_positional_arguments_may_have_the_order_of_either_release():
    def key(declare):
        graph = new_graph()
        results = declare(graph, graph.tensor([2, 4, 3, 3]), graph.tensor([1, 4, 3, 3]), graph.tensor([1, 1, 1, 1]))
        (results[0] if isinstance(results, list) else results).set_output(True)
        return graph.key()

    add, logical, ones = cudnn.reduction_mode.ADD, cudnn.reshape_mode.LOGICAL, [1, 1]
    for first, *others in [
        [lambda g, x, w, e: g.layernorm(TRAINING, x, w, w, e), lambda g, x, w, e: g.layernorm(x, w, w, e, TRAINING)],
        [
            lambda g, x, w, e: g.rmsnorm(TRAINING, x, w, None, e),
            lambda g, x, w, e: g.rmsnorm(x, w, epsilon=e, norm_forward_phase=TRAINING),
        ],
        [lambda g, x, *_: g.swish(x, 2, HALF, "n"), lambda g, x, *_: g.swish(x, 2, "n", HALF)],
        [lambda g, x, *_: g.swish_backward(x, x, HALF, 2), lambda g, x, *_: g.swish_backward(x, x, 2, "", HALF)],
        [
            lambda g, x, *_: g.reduction(x, add).set_dim([2, 1, 1, 1]),
            lambda g, x, *_: g.reduction(x, None, add, out_dims=[2, 1, 1, 1]),
        ],
        [
            lambda g, x, *_: g.reshape(x, "", logical).set_dim([72]),
            lambda g, x, *_: g.reshape(x, logical, out_dims={"OUT_0": [72]}),
        ],
        [
            lambda g, x, w, _: g.conv_fprop(x, w, **SAME),
            lambda g, x, w, _: g.conv_fprop(x, w, ones, ones, ones, ones),
            lambda g, x, w, _: g.conv_fprop(x, w, ones, None, None, ones, ones),
        ],
    ]:
        assert {key(other) for other in others} == {key(first)}


def test_operations_take_arrays_and_execute_takes_names_and_builds(device):
    graph, a, b = cudnn.pygraph(io_data_type=torch.float16), image(1, 1, 24, 32)[0], image(1, 1, 32, 16)[0]
    y = graph.relu(graph.matmul(a, b, enable_pdl=True)).set_output(True)
    graph.execute({"relu.0::OUT_0": (out := allocated(y))})
    assert_near(out, (a.double() @ b.double()).relu())
    graph.execute(tensor_to_device_buffer={"matmul.0::A": -a, y: out})
    assert_near(out, (-a.double() @ b.double()).relu())
    with pytest.raises(ValueError, match="'matmul::A'"):
        graph.execute({"matmul::A": a})
    with pytest.raises(ValueError, match="1 buffers for 2 tensor_uids"):
        graph.execute([a], tensor_uids=[1, 2])


def test_a_graph_can_be_inspected():
    graph = new_graph()
    x, twin = graph.tensor([2, 3], name="x"), graph.tensor([2, 3], name="twin")
    y = graph.reshape(graph.leaky_relu(graph.add(x, twin), 0.5, name="act"), out_dims=[6]).set_output(True)
    assert (x.uid, x.stride, x.data_type, y.dim, graph.context.io_data_type) == (1, [3, 1], HALF, [6], HALF)
    assert [node.node_type.name for node in graph.nodes] == ["POINTWISE", "POINTWISE", "RESHAPE"]
    assert graph.get_node("add.0").inputs == {"IN_0": x, "IN_1": twin} and graph.get_node("sub.0") is None
    assert graph.inspect()["nodes"][1]["params"] == {"negative_slope": 0.5, "mode": "leaky_relu"}
    assert (graph.get_inputs(), graph.get_outputs()) == ([x, twin], [y])
    assert graph.find_tensor("reshape.0::OUT_0") is graph.find_tensor(y.uid) is graph.tensors[y.name] is y
    twin.name = "x"
    with pytest.raises(ValueError, match="ambiguous"):
        graph.find_tensor("x")


def test_a_uid_that_the_program_sets_displaces_only_one_that_it_did_not():
    graph = new_graph()
    x, freqs = graph.tensor([1, 1, 4, 4]), graph.tensor([4, 1, 1, 4])
    y = graph.rope(x, freqs).set_output(True).set_uid(1)
    graph.key()  # which numbers the tensors inside the operation too
    later = [graph.neg(x).set_uid(uid) for uid in range(2, 9)]
    graph.validate()
    assert [each.uid for each in (y, *later)] == list(range(1, 9)) and min(x.uid, freqs.uid) > 8
    with pytest.raises(ValueError, match="cannot both have the uid 1"):
        x.set_uid(1)


def test_every_listed_plan_can_be_made_again_from_its_engine_and_knobs():
    def two_products():
        graph = new_graph(device_property=cudnn.create_device_properties(HOPPER))
        x, w = graph.tensor([1, 512, 256]), graph.tensor([1, 256, 8])
        graph.matmul(graph.matmul(x, graph.transpose(x, [0, 2, 1])), graph.matmul(x, w)).set_output(True)
        graph.build()
        return graph

    listing, again = two_products(), two_products()
    for plan in listing.plans:
        again.create_execution_plan(plan.engine_id, plan.knobs)
    assert len(listing.plans) > 2 and again.plans == listing.plans
    assert len({repr(plan) for plan in listing.plans}) == len(listing.plans)
    sizes = [[g.get_plan_name_at_index(n) for n in range(len(g.plans))] for g in (listing, again)]
    assert sizes[0] == sizes[1]


def test_a_selected_plan_is_the_one_that_is_built_and_saved(device):
    graph, feeds, C, expected = product()
    graph.create_execution_plans()
    last = graph.get_execution_plan_count() - 1
    graph.select_plan(last).build_plans()
    loaded, c = cudnn.pygraph(), allocated(C)
    loaded.deserialize(None, graph.serialize(as_bytes=True), True, False)
    assert loaded.get_plan_name_at_index(0) == graph.get_plan_name_at_index(last)
    loaded.execute(feeds | {C: c})
    assert_near(c, expected)


def test_notes_that_no_plan_has_can_be_deselected_but_not_selected():
    graph, notes = new_graph(), [cudnn.numerical_note.BATCH_INVARIANT]
    with pytest.raises(cudnn.cudnnGraphNotSupportedError, match="BATCH_INVARIANT"):
        graph.deselect_numeric_notes(notes).select_numeric_notes(notes)


def test_a_handle_is_an_integer_with_attributes():
    handle = cudnn.Handle(1234, None, 0)
    cudnn.set_stream(copy.deepcopy(handle), 77)
    assert isinstance(cudnn.create_handle(), cudnn.handle) and cudnn.get_stream(int(handle)) == handle.stream == 77
    cudnn.destroy_handle(handle), cudnn.destroy_handle(handle)
    assert handle.backend_handle is None


@pytest.mark.parametrize("rope_dim", [0, 8])
def test_rope_turns_the_last_elements_by_the_first_half_of_freqs(device, rope_dim):
    graph, size = new_graph(), rope_dim or 24
    x, freqs = torch.randn(2, 5, 3, 24).half().transpose(1, 2), 100 * torch.randn(7, 1, 1, size)
    X, Freqs = feeds = declared(graph, x, freqs)

    def turned(x):
        angles, (kept, low, high) = freqs[:5, 0, 0, : size // 2].double(), x.split([24 - size, size // 2, size // 2], 3)
        turn = torch.complex(low, high) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([kept, turn.real, turn.imag], 3) / 2

    y, dx = run(graph, feeds, graph.rope(X, Freqs, 0.5, rope_dim), graph.rope_backward(X, Freqs, 0.5, rope_dim))
    expected, backward = torch.func.vjp(turned, x.double())
    assert_near(y, expected), assert_near(dx, backward(x.double())[0])
    assert y.stride() == dx.stride() == x.stride()
    with pytest.raises(ValueError, match="length or more"):
        (other := new_graph()).rope(other.tensor([1, 1, 8, 4]), other.tensor([7, 1, 1, 4]))


@pytest.mark.parametrize(
    ("norm", "shape", "axes"),
    [
        ("layernorm", (3, 1, 8), [2]),
        ("layernorm", (1, 4, 8), [2]),
        ("rmsnorm", (3, 1, 8), [2]),
        ("instancenorm", (3, 4, 1), [2]),
        ("layernorm", None, [1, 2]),
        ("rmsnorm", None, [1, 2]),
    ],
)
def test_adaptive_norms_and_those_without_a_scale(device, norm, shape, axes):
    def normalized(x, scale=1):
        x = x if norm == "rmsnorm" else x - x.mean(axes, True)
        return x * (x.square().mean(axes, True) + 1e-5).rsqrt() * scale

    graph, x, dy, scales = (
        new_graph(FLOAT),
        torch.randn(3, 4, 8),
        torch.randn(3, 4, 8),
        [torch.randn(shape)] if shape else [],
    )
    X, DY, *Scales = feeds = declared(graph, x, dy, *scales)
    Scale, adaptive = next(iter(Scales), None), bool(shape)
    y, *statistics = getattr(graph, norm)(X, Scale, norm_forward_phase=TRAINING, adaptive=adaptive)
    dx, dscale, _ = getattr(graph, f"{norm}_backward")(DY, X, Scale, *statistics, adaptive=adaptive)
    expected, backward = torch.func.vjp(normalized, x, *scales)
    for actual, wanted in zip(
        run(graph, feeds, *filter(None, [y, dx, dscale])), [expected, *backward(dy)], strict=True
    ):
        assert_near(actual, wanted)
        assert actual.is_contiguous() or not adaptive


def attended(q, k, v, change=lambda scores: scores):
    return change(q.double() @ k.double().mT / 4).softmax(3) @ v.double()


@pytest.mark.parametrize("is_boolean", [True, False])
def test_attention_with_masks_of_keys(device, is_boolean):
    graph, q, k = new_graph(), torch.randn(2, 5, 2, 16).half().transpose(1, 2), torch.randn(2, 2, 40, 16).half()
    keys = torch.rand(2, 1, 1, 40) > 0.2 if is_boolean else torch.randn(2, 1, 1, 40)
    words = torch.randint(-(2**31), 2**31, (2, 1, 5, 4), dtype=torch.int32)
    Q, K, Keys, Words = feeds = declared(graph, q, k, keys, words)
    (o,) = run(
        graph, feeds, graph.sdpa(Q, K, K, generate_stats=False, attn_scale=0.25, kv_mask=Keys, key_mask=Words)[0]
    )
    bits = (words[..., None] >> torch.arange(32) & 1).flatten(3)[..., :40]
    assert_near(o, attended(q, k, k, lambda scores: scores + (keys.log() if is_boolean else keys) + bits.log()))
    assert o.is_contiguous()  # as 1.35 lays it out, whatever Q's strides


def test_attention_with_fp8_keys_and_values_and_a_folded_scale(device):
    graph, q = new_graph(), torch.randn(1, 2, 5, 16).half()
    k, v = (torch.randn(1, 2, 32, 16).to(torch.float8_e4m3fn) for _ in "kv")
    scales = {
        graph.tensor([1] * 4, None, FLOAT, is_pass_by_value=True): torch.tensor([n], device="cpu") for n in (0.5, 3.0)
    }
    feeds, (descale_k, descale_v) = declared(graph, q, k, v), scales
    o, _ = graph.sdpa(*feeds, generate_stats=False, attn_scale_prefolded=True, descale_k=descale_k, descale_v=descale_v)
    assert o.name == "sdpa.0::O"
    assert_near(
        run(graph, feeds | scales, o)[0], attended(q.double() * 4 * math.log(2), k.double() / 2, v.double() * 3)
    )


def test_arguments_for_block_scaling_and_experts_are_refused_by_name():
    graph = new_graph()
    x = graph.tensor([1, 1, 8, 8])
    with pytest.raises(cudnn.cudnnGraphNotSupportedError, match="block_descale_k"):
        graph.sdpa(x, x, x, generate_stats=False, block_descale_k=x)
    with pytest.raises(cudnn.cudnnGraphNotSupportedError, match="group_offset"):
        graph.reduction(x, mode=cudnn.reduction_mode.ADD, group_offset=x)
    with pytest.raises(AttributeError, match="'GemmSwigluSm100'; it lacks cuDNN's kernels"):
        cudnn.GemmSwigluSm100  # noqa: B018


def test_a_view_keeps_its_inputs_type(device):
    graph, x = new_graph(), torch.randn(4, 6)
    feeds = declared(graph, x)
    y = graph.transpose(*feeds, [1, 0]).set_output(True)
    assert y.data_type is FLOAT and torch.equal(run(graph, feeds, y)[0], x.T)
