"""Attention on FP8, and on FP8 keys and values under 16-bit queries."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch

import frontend as fe
from conftest import create_handle
from frontend.ir.sizes import is_fixed
from tests.helpers import Net, assert_close, bfloat16, data_type
from tests.ops.attention_cases import FP8_SCALE, Case, Problem

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
WGMMA, MMA, DIRECT = ENGINES = ["attention_wgmma", "attention_mma", "direct"]
HALF, FLOAT = fe.DataType_t.HALF, fe.DataType_t.FLOAT


class Fp8Problem(Problem):
    """All four operands are FP8. O is stored times 2, and the gradients as they are."""

    IN_FP8 = ("q", "k", "v", "do")

    def _sdpa(self, q, k, v, attributes):
        self.descale = self.net.input([1 / FP8_SCALE], dtype=np.float32)
        o, stats, *amaxes = self.graph.sdpa_fp8(q, k, v, *[self.descale] * 3, 1 / 8, 8, 2, attributes)
        self.amaxes = {"s": amaxes[0].set_output(True), "o": amaxes[1].set_output(True)}
        return o, stats

    def _sdpa_backward(self, *arguments):
        descales = *[self.descale] * 3, 0.5, self.descale, 1 / 256, 1 / 32
        found = self.graph.sdpa_fp8_backward(*arguments[:6], *descales, 256, 1, 1, 1, 32, arguments[6])
        self.amaxes |= {name: x.set_output(True) for name, x in zip(("dq", "dk", "dv", "dp"), found[3:], strict=True)}
        return found[:3]

    def check(self, handle, engine=None, index=None):
        """Rounding the weights moves each term by up to half a unit of FP8, and so the results' norm by no more."""
        expected, results = self.reference(torch.float64), self.run(handle, engine, index)
        expected["o"] *= 2
        for name, tensor in self.outputs.items():
            label, is_finite = f"{name} for {self.case}\n{self.graph.explain()}", np.isfinite(expected[name])
            actual, wanted = self.padded(name, results[tensor], expected[name]), expected[name][is_finite]
            np.testing.assert_array_equal(actual[~is_finite], expected[name][~is_finite], label)
            relative = (
                2e-3 if name in ("stats", "logit_max", "score_sum_exp") else ml_dtypes.finfo(self.case.fp8).eps / 2
            )
            # A sum that cancels, as the scores' gradient does in a row of one key, still has its terms' errors.
            size = np.linalg.norm(wanted) + np.sqrt(wanted.size) * (name[0] == "d") / 4
            size *= np.sqrt(self.case.batch * self.case.queries) if name == "dsink" else 1
            assert np.linalg.norm(actual[is_finite] - wanted) <= float(relative) * size, label
            if name in self.amaxes:
                amax = results[self.amaxes[name]].item() * (2 if name == "o" else 1)
                assert amax == pytest.approx(np.abs(actual).max(), 2**-7, 1e-6), label


def random_case(engine, seed, longest, largest):
    case = Case.random(1000 + 100 * ENGINES.index(engine) + seed, longest, largest)
    if seed % 4 or (case.page and engine == WGMMA):  # other head sizes are widened by copies
        case = replace(case, sizes=tuple(size + size % 16 for size in case.sizes))
    return replace(case, fp8=E4M3 if seed % 3 else E5M2)


def check_random_cases(handle, engine, seed, longest, largest):
    case = random_case(engine, seed, longest, largest)
    chosen = None if handle.device == "cpu" else engine
    Fp8Problem(case).check(handle, chosen)
    if not (case.page and engine == WGMMA):
        Problem(replace(case, backward=False)).check(handle, chosen)


@pytest.mark.parametrize("seed", range(16))
def test_random_cases_on_numpy(seed):
    check_random_cases(create_handle("cpu"), DIRECT, seed, 100, 64)


@pytest.mark.parametrize(("engine", "seed"), [(e, n) for e in ENGINES for n in range(2 if e == DIRECT else 16)])
def test_random_cases_on_a_gpu(gpu_handle, engine, seed):
    check_random_cases(gpu_handle, engine, seed, 700, 256)


@pytest.mark.parametrize("engine", [WGMMA, MMA])
def test_pages_and_several_steps(device_handle, engine):
    options = {"padded": True, "page": 16, "sink": True, "backward": False, "seed": 4}
    case = Case(heads=(2, 1, 1), queries=20, keys=300, sizes=(48, 80), fp8=E4M3, **options)
    Fp8Problem(case).check(device_handle, engine, 0)


def test_scores_may_rise_above_the_running_maximum(device_handle):
    """The steps go backwards. In turn they raise the maximum by less than FP8 has room for, by more, and by less."""
    net = on(Net(E4M3), device_handle, WGMMA)
    levels = np.repeat([7, 6, 2, 0], 192)
    q, k = net.input(np.ones((1, 1, 128, 80))), net.input(np.eye(1, 80)[None, None] * levels[:, None])
    v, peak = net.integers((1, 1, len(levels), 80)), net.graph.tensor(fe.Tensor_attributes())
    o = net.graph.sdpa_fp8(q, k, v, 1, 1, 1, attributes=fe.SDPA_attributes().set_logit_max(peak))[0]
    actual, greatest = net.run(device_handle, o.set_data_type(FLOAT), peak)
    expected = np.exp(levels) / np.exp(levels).sum() @ net.exact(v)[0].numpy()
    assert np.linalg.norm(actual[0, 0, -1] - expected) < 2**-4 * np.linalg.norm(expected) and (greatest == 7).all()


@pytest.mark.parametrize("sm", ["sm_80", "sm_90"])
def test_decoding_from_pages_of_fp8_is_one_kernel_without_a_copy(sm):
    case = Case(bfloat16, 64, (8, 8, 8), 1, 64, (128, 128), padded=True, page=16, backward=False, fp8=E4M3)
    graph = Problem(case).graph.build_operation_graph(fe.create_handle(sm))
    assert "1 kernel(s)" in graph.explain() and graph.get_workspace_size() == 0


def test_keys_of_fp8_split_among_blocks(device_handle):
    case = Case(bfloat16, 1, (4, 1, 1), 1, 1000, (32, 32), backward=False, fp8=E5M2)
    problem = Problem(case)
    problem.check(device_handle)
    assert "keys split" in problem.graph.explain()


def rounded(x, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    return x.clip(-largest, largest).astype(dtype).astype(np.float64)


def on(net, handle, engine):
    net.graph.select_engines([engine, *([DIRECT] if handle.device == "cpu" else [])])
    return net


@pytest.mark.parametrize(("engine", "dtype", "descale_k"), [(WGMMA, E4M3, 0.5), (MMA, E5M2, -0.5)])
def test_the_forward_pass_rounds_its_weights_and_saturates(handle, engine, dtype, descale_k):
    """All keys are in one step, so that the running maximum is the row's."""
    net = on(Net(dtype), handle, engine)
    inputs = [net.integers((1, 2, length, 32)) for length in (20, 16, 16)]
    scales = [net.input([x], dtype=np.float32) for x in (0.25, descale_k, 3, 0.125, 4, 256)]
    o, _, amax_s, amax_o = net.graph.sdpa_fp8(*inputs, *scales)
    actual = net.run(handle, o.set_data_type(data_type(E4M3)), amax_s, amax_o)

    q, k, v = (x.numpy() for x in net.exact(*inputs))
    scores = q @ k.swapaxes(2, 3) * 0.25 * descale_k
    odds = np.exp(scores - scores.max(3, keepdims=True))
    expected = rounded(32 * odds, dtype) / 32 @ v / odds.sum(3, keepdims=True) * 3 * 0.125 * 4
    assert (actual[0].astype(np.float64) == rounded(256 * expected, E4M3)).mean() > 0.98 and actual[0].max() == 448
    assert actual[1].item() == pytest.approx((1 / odds.sum(3)).max(), 1e-5)
    assert actual[2].item() == pytest.approx(np.abs(expected).max(), 1e-3)


def test_the_backward_pass_rounds_the_weights_and_the_gradient_of_the_scores(handle):
    net = Net(E4M3)
    inputs = [net.integers((1, 1, 24, 16), dtype=dtype) for dtype in (E4M3, E4M3, E4M3, np.float16, E5M2)]
    q, k, v, o, do = (x.numpy() * n for x, n in zip(net.exact(*inputs), (0.5, 0.25, 2, 0.125, 4), strict=True))
    odds = np.exp(q @ k.swapaxes(2, 3) * 0.5)
    stats = net.input(np.log(odds.sum(3, keepdims=True)), dtype=np.float32)
    descales, scales = (0.5, 0.25, 2, 0.125, 4, 1 / 32, 1 / 4), (64, 2, 3, 5, 8)
    attributes = fe.SDPA_backward_attributes().set_attn_scale(0.5)
    found = net.graph.sdpa_fp8_backward(*inputs, stats, *descales, *scales, attributes)
    actual = net.run(handle, *(x.set_data_type(FLOAT) for x in found))

    p = odds / odds.sum(3, keepdims=True)
    ds = p * (do @ v.swapaxes(2, 3) - (o * do).sum(3, keepdims=True)) * 0.5
    rounded_p, rounded_ds = rounded(64 * p, E4M3) / 32, rounded(8 * ds, E5M2) / 4
    gradients = rounded_ds @ k, rounded_ds.swapaxes(2, 3) @ q, rounded_p.swapaxes(2, 3) @ do
    expected = [x * n for x, n in zip(gradients, scales[1:4], strict=True)]
    expected += [np.abs(x).max(keepdims=True) for x in (*gradients, ds)]
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, torch.tensor(theirs))


def test_the_backward_pass_needs_memory_in_proportion_to_the_length():
    def workspace(length):
        graph = fe.Graph().set_io_data_type(data_type(E4M3))
        x = graph.tensor(fe.Tensor_attributes(dim=(1, 4, length, 64)))
        stats = graph.tensor(fe.Tensor_attributes(dim=(1, 4, length, 1), data_type=FLOAT))
        for result in graph.sdpa_fp8_backward(x, x, x, x, x, stats, *[0.5] * 12):
            result.set_output(True)
        return graph.build_operation_graph(fe.create_handle("sm_90")).get_workspace_size()

    assert workspace(16384) < 4.5 * workspace(4096)


def test_one_plan_serves_many_lengths():
    graph = fe.Graph().set_io_data_type(data_type(E4M3)).select_engines([WGMMA])
    x = graph.tensor(fe.Tensor_attributes(dim=(fe.Dim("batch"), 4, fe.Dim("length"), 64)))
    graph.sdpa_fp8(x, x, x, 0.5, 0.5, 0.5)[0].set_output(True)
    kernels = graph.build_operation_graph(fe.create_handle("sm_90")).compilation.plan().all_kernels
    assert [kernel.name for kernel in kernels] == ["transpose_values", "sdpa"]
    assert not is_fixed(*kernels[0].grid)


def test_errors():
    def declared(dtype, descale_dims=(1,), attributes=None):
        graph = fe.Graph().set_io_data_type(dtype)
        x = graph.tensor(fe.Tensor_attributes(dim=(1, 2, 8, 16)))
        descale = graph.tensor(fe.Tensor_attributes(dim=descale_dims, data_type=FLOAT))
        graph.sdpa_fp8(x, x, x, descale, 1, 1, attributes=attributes)[0].set_output(True)
        graph.validate()

    with pytest.raises(fe.FrontendError, match="q is HALF, but must be FP8"):
        declared(HALF)
    with pytest.raises(fe.FrontendError, match=r"descale_q is \(1, 2, 1, 1\)"):
        declared(data_type(E4M3), (1, 2, 1, 1))
    with pytest.raises(fe.FrontendError, match="takes its descales as arguments"):
        declared(data_type(E4M3), attributes=fe.SDPA_attributes().set_descale_v(2))
