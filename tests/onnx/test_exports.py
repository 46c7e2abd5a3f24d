"""What today's exporter writes for transformers, and what ONNX Runtime's quantizer wrote for MiniLM."""

import os
from functools import cache

import numpy as np
import onnx
import pytest

import frontend as fe
from frontend.onnx import load
from tests.onnx.exports import exported, feeds_of
from tests.onnx.one_node import onnx_runtime

HALF = fe.DataType_t.HALF
# Each pair of sizes is in one class. Llama's are a prompt with an empty cache, a step, and several tokens at once.
CALLS = {
    "bert": [[(3, 7), (2, 19)]],
    "vit": [[(2,), (3,)]],
    "llama": [[(2, 5, 0), (3, 3, 0)], [(2, 1, 9), (3, 1, 6)], [(3, 7, 5), (2, 9, 6)]],
}
EXPORTS = [(name, opset) for name in CALLS for opset in (None, 23)]
if os.environ.get("FRONTEND_TEST_EXPORTS") != "all":  # An export takes seconds.
    EXPORTS = [("llama", None)]  # The test of benchmarks/onnx_bert.py exports BERT at opset 23.
model_of = cache(exported)


def expected(name, opset, feeds):
    if (name, opset) != ("llama", 23):
        return onnx_runtime(model_of(name, opset), feeds)
    # The exporter gives all sequences one table of angles, which ONNX Runtime takes only for a batch of 1.
    rows = ({key: x[n : n + 1] for key, x in feeds.items()} for n in range(len(feeds["input_ids"])))
    return [*map(np.concatenate, zip(*(onnx_runtime(model_of(name, opset), row) for row in rows), strict=True))]


@pytest.mark.parametrize(("name", "opset"), EXPORTS)
@pytest.mark.usefixtures("only_own_class")
def test_exports_give_onnx_runtimes_results(real_handle, name, opset):
    for precision, tolerance in [(fe.DataType_t.FLOAT, 1e-4), (HALF, 3e-2)]:
        network = load(model_of(name, opset), precision, real_handle)
        for sizes in (sizes for pair in CALLS[name] for sizes in pair):
            feeds = feeds_of(name, *sizes)
            results, wanted = [*network.execute(feeds).values()], expected(name, opset, feeds)
            for ours, theirs in zip(results, wanted, strict=True):
                np.testing.assert_allclose(ours, theirs, atol=tolerance)


@pytest.mark.parametrize(("name", "opset"), EXPORTS)
@pytest.mark.usefixtures("only_own_class")
def test_one_plan_with_fused_attention_serves_a_class(offline, name, opset):
    network = load(model_of(name, opset), HALF, offline)
    for pair in CALLS[name]:
        plans = set()
        for sizes in pair:
            for key, array in feeds_of(name, *sizes).items():
                network.set_input_shape(key, array.shape)
            plans.add(network.optimize()._latest.plan)
        (plan,) = plans
        labels = [pick.group.label for pick in plan.compilation.plan().picks]
        assert labels[labels.index("sdpa") + 1].startswith("matmul") and not any("softmax" in each for each in labels)
        assert len(plan.messages) == (name != "vit")  # Only the tokens need a check.


def quantized_minilm():
    from huggingface_hub import hf_hub_download

    return onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))


def tokens(seed):
    ids, mask = np.random.default_rng(seed).integers(1000, 20000, (3, 17)), np.arange(17) < np.array([[17], [9], [4]])
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": 0 * ids}


def exposed(model, op_type, side):
    """Makes these nodes' inputs or outputs the model's outputs too, and returns the nodes."""
    nodes = [node for node in model.graph.node if node.op_type == op_type]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for node in nodes for name in getattr(node, side))
    return nodes


def by_name(model, feeds):
    return dict(zip((value.name for value in model.graph.output), onnx_runtime(model, feeds, False), strict=True))


@pytest.mark.download
@pytest.mark.usefixtures("only_own_class")
def test_quantized_minilms_layers_are_exact_on_onnx_runtimes_inputs(real_handle):
    model, feeds = quantized_minilm(), tokens(0)
    quantizers = exposed(model, "DynamicQuantizeLinear", "input")
    layers = exposed(model, "DynamicQuantizeLinear", "output") + exposed(model, "MatMulInteger", "output")
    theirs = by_name(model, feeds)
    for node in quantizers:
        array, node.input[0] = theirs[node.input[0]], f"{node.input[0]} given"
        feeds[node.input[0]] = array
        model.graph.input.append(onnx.helper.make_tensor_value_info(node.input[0], onnx.TensorProto.FLOAT, array.shape))
    exact = {name for node in layers for name in node.output}
    assert len(exact) == 24 * 3 + 36
    for name, ours in load(model, handle=real_handle).execute(feeds).items():
        np.testing.assert_allclose(ours, theirs[name], rtol=0, atol=0 if name in exact else 1e-4, err_msg=name)


@pytest.mark.download
@pytest.mark.usefixtures("only_own_class")
def test_quantized_minilm_gives_onnx_runtimes_results_until_a_value_lies_on_a_tie(real_handle):
    model = quantized_minilm()
    quantizers = exposed(model, "DynamicQuantizeLinear", "input")
    exposed(model, "DynamicQuantizeLinear", "output")
    network = load(model, handle=real_handle)
    for feeds in map(tokens, (0, 2)):
        ours, theirs = network.execute(feeds), by_name(model, feeds)
        for (x,), (codes, scale, _) in ((node.input, node.output) for node in quantizers):
            np.testing.assert_allclose(ours[x], theirs[x], atol=1e-4)
            if (is_flipped := ours[codes] != theirs[codes]).any():
                np.testing.assert_allclose(theirs[x][is_flipped] / theirs[scale] % 1, 0.5, atol=1e-4)
                break
        else:
            np.testing.assert_allclose(ours["last_hidden_state"], theirs["last_hidden_state"], atol=1e-4)
