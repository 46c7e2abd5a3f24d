"""Models of one node, run by this library and by ONNX Runtime."""

import numpy as np
import onnxruntime
from onnx import ValueInfoProto, helper, numpy_helper

from frontend.onnx import load


def model_of(op, *operands, fed=1, opset=21, **attributes):
    """The first `fed` operands are inputs, and the others constants. None leaves one out. Also returns the feeds."""
    names = ["" if operand is None else f"x{number}" for number, operand in enumerate(operands)]
    arrays = {name: np.asarray(operand) for name, operand in zip(names, operands, strict=True) if name}
    feeds = {name: arrays.pop(name) for name in names[:fed]}
    types = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in feeds.items()}
    graph = helper.make_graph(
        [helper.make_node(op, names, ["y"], "node", **attributes)],
        "graph",
        [helper.make_tensor_value_info(name, types[name], array.shape) for name, array in feeds.items()],
        [ValueInfoProto(name="y")],
        [numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)]), feeds


def ours(handle, *node, **settings):
    model, feeds = model_of(*node, **settings)
    return load(model, handle=handle).execute(feeds)["y"]


def onnx_runtime(model, feeds, optimizes=True):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if not optimizes:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def theirs(*node, **settings):
    return onnx_runtime(*model_of(*node, **settings))[0]
