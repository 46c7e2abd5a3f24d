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
            if (name, opset, precision) == ("llama", None, HALF):
                # The mask's lowest float becomes -inf, so padding on the left attends to nothing, as in PyTorch.
                is_token = feeds["attention_mask"][:, sizes[2] :] == 1
                assert np.isfinite(results[0]).all()
                results[0], wanted[0] = results[0][is_token], wanted[0][is_token]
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


@pytest.mark.download
def test_quantized_minilm_gives_onnx_runtimes_results(real_handle):
    """One value that rounds the other way grows to the size of the quantization's error. So each quantizer reads ONNX
    Runtime's input, and all that lies between two of them must agree."""
    from huggingface_hub import hf_hub_download

    model = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))
    ids, mask = np.random.default_rng(0).integers(1000, 20000, (2, 9)), np.tri(2, 9, 5, np.int64)
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
    quantizers = [node for node in model.graph.node if node.op_type == "DynamicQuantizeLinear"]
    model.graph.output.extend(onnx.ValueInfoProto(name=node.input[0]) for node in quantizers)
    theirs = onnx_runtime(model, feeds)
    for node, array in zip(quantizers, theirs[1:], strict=True):
        node.input[0] += " given"
        feeds[node.input[0]] = array
        model.graph.input.append(onnx.helper.make_tensor_value_info(node.input[0], onnx.TensorProto.FLOAT, array.shape))
    assert len(quantizers) == 24
    for ours, array in zip(load(model, handle=real_handle).execute(feeds).values(), theirs, strict=True):
        np.testing.assert_allclose(ours, array, atol=1e-4)
