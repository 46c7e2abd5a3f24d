"""ONNX's own tests of single operators."""

import copy
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import frontend as fe
from frontend.importing.operators import OPERATORS
from frontend.onnx import backend, load
from tests.onnx.one_node import onnx_runtime

# Its stored result comes from ONNX's reference evaluator, whose divisor is wrong in ceil mode.
ASK_ONNX_RUNTIME = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
REFUSALS = (
    r"the type (float8_e4m3fnuz|float8_e5m2fnuz|float8_e8m0fnu|float4_e2m1fn|u?int[24]|object) is not"
    "|saturate=0|training_mode|sequence_type|optional_type|the output Indices|tf_crop_and_resize"
    "|reduction '(mul|max|min|mean)' is not"
)
# ONNX Runtime leaves dilations out of SAME padding, returns E4M3 as bytes, and takes the mean of nothing as 0, not NaN.
ONNX_RUNTIME_DIFFERS = "averagepool_1d_dilations_same|to_FLOAT8E4M3FN|reduce_mean_default_axes"
NOT_ONNXS = {"Dense", "com.microsoft.MatMulNBits"}


@pytest.fixture(scope="module")
def cases():
    """An expanded case runs another operator's definition, and wants the rounding of the whole."""
    with warnings.catch_warnings(action="ignore"):
        every = collect_testcases(None)
    return [case for case in every if "_expanded" not in case.name and types_of(case) <= OPERATORS.keys()]


def types_of(case):
    return {node.op_type for node in case.model.graph.node}


def arrays(values):
    return [onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value for value in values]


def check(case, handle=None):
    network = load(case.model, handle=handle or fe.create_handle("cpu"))
    for inputs, outputs in case.data_sets:
        if case.name == ASK_ONNX_RUNTIME:
            import onnxruntime

            case.model.ir_version = min(case.model.ir_version, 10)
            outputs = onnxruntime.InferenceSession(case.model.SerializeToString()).run(None, {"x": inputs[0]})
        results = network.execute(dict(zip(network.get_input_names(), arrays(inputs), strict=True)))
        for actual, expected in zip(
            map(results.get, network.get_output_names()), map(np.asarray, arrays(outputs)), strict=True
        ):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), case.name
            wide = float if expected.dtype.kind not in "iub" else expected.dtype
            rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol  # as in ONNX's runner
            np.testing.assert_allclose(actual.astype(wide), expected.astype(wide), rtol, case.atol, err_msg=case.name)


def test_each_is_right_or_refused_by_name(cases):
    refused = {}
    for case in cases:
        try:
            check(case)
        except fe.GraphNotSupportedError as error:
            refused[case.name] = str(error)
    assert {name: why for name, why in refused.items() if not re.search(REFUSALS, why)} == {}
    # CastLike's cases are Cast's over again.
    distinct = [case.name for case in cases if types_of(case) != {"CastLike"}]
    assert len(distinct) > 700
    assert sum(name not in refused for name in distinct) >= 0.9 * len(distinct)
    assert OPERATORS.keys() - set().union(*(types_of(case) for case in cases if case.name not in refused)) == NOT_ONNXS


def test_attention_kernels_are_within_one_ulp_in_float16(cases, device_handle):
    chosen = [case for case in cases if re.fullmatch("test_attention_4d(_causal)?_fp16", case.name)]
    for case in chosen:
        check(case, device_handle)
    assert len(chosen) == 2


def with_empty_batch(case):
    """Variants of a case's model and feeds, in which the first input, or each with as many rows, has none."""
    model, (inputs, _) = copy.deepcopy(case.model), case.data_sets[0]
    feeds = dict(zip((value.name for value in model.graph.input), arrays(inputs), strict=False))
    if not feeds or not all(isinstance(x, np.ndarray | np.generic) for x in feeds.values()):
        return
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")
    model.ir_version, first = min(model.ir_version, 10), next(iter(feeds.values()))
    if first.ndim:
        if types_of(case) != {"Concat"}:  # ONNX Runtime ignores an empty part's other sizes, which ONNX forbids.
            yield model, {name: x[:0] if x is first else x for name, x in feeds.items()}
        if sum(x.shape[:1] == first.shape[:1] for x in feeds.values()) > 1:
            yield model, {name: x[:0] if x.shape == first.shape else x for name, x in feeds.items()}


def test_an_empty_batch_passes_wherever_onnx_runtime_takes_it(cases):
    compared, wrong = set(), {}
    for case in (case for case in cases if not re.search(ONNX_RUNTIME_DIFFERS, case.name)):
        for model, feeds in with_empty_batch(case):
            try:
                expected = onnx_runtime(model, {name: np.asarray(x) for name, x in feeds.items()})
            except Exception:  # ONNX Runtime's errors have no other common base.
                continue
            try:
                for a, b in zip(backend.prepare(model).run(feeds), expected, strict=True):
                    np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-6, strict=True)
                compared |= types_of(case)
            except (fe.FrontendError, AssertionError) as error:
                if not re.search(REFUSALS, str(error)):
                    wrong[case.name] = str(error)
    assert wrong == {}
    # test_edges.py and test_transformer_operators.py have those that are left.
    left = "Constant Range Gemm GroupNormalization GatherND ScatterND ScatterElements GridSample RotaryEmbedding"
    assert OPERATORS.keys() - compared - NOT_ONNXS <= {*left.split(), "QuantizeLinear", "DequantizeLinear"}
