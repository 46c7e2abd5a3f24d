"""No candidate of any engine exceeds a limit of its GPU, and a kernel that does is refused before it is compiled."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

import frontend as fe
from frontend.backends.gpu.arch.target import typical_target
from frontend.backends.gpu.backend import offline_backend
from frontend.backends.gpu.kernel import Kernel
from frontend.backends.gpu.limits import check_limits
from frontend.backends.gpu.plan import SavedPlan
from frontend.planner.candidate import Declined
from frontend.planner.engines import engines_for
from tests.backends.test_compile import CASES
from tests.helpers import Net, bfloat16, channels_last, column_major, row_major
from tests.passes.test_fusion import declare

ARCHITECTURES = [80, 89, 90, 120], [86, 90, 100]  # the graphs take these lists in turn


def with_operands(net, y, count, layout):
    """An epilogue with so many full-size operands."""
    for _ in range(count):
        y = y * declare(net, y.get_dim(), layout)
    return [y]


def heavy_matmul(count):
    def outputs(net):
        product = declare(net, (1, 4096, 1024)) @ declare(net, (1, 1024, 4096), column_major)
        return with_operands(net, product, count, row_major)

    return outputs


def heavy_conv(x, w):
    def outputs(net):
        y = net.conv(declare(net, x, channels_last), declare(net, w, channels_last), padding=[1, 1])
        return with_operands(net, y, 3, channels_last)

    return outputs


GRAPHS = {name: (dtype, outputs) for name, (dtype, outputs, _) in CASES.items()} | {
    "matmul, 2 operands": (np.float16, heavy_matmul(2)),
    "matmul, 3 operands": (np.float16, heavy_matmul(3)),
    "matmul, 6 operands": (bfloat16, heavy_matmul(6)),
    "3x3, 3 operands": (np.float16, heavy_conv((32, 128, 28, 28), (256, 128, 3, 3))),
    "stem, 3 operands": (np.float16, heavy_conv((16, 3, 224, 224), (64, 3, 7, 7))),
    "depthwise, 3 operands": (np.float16, heavy_conv((32, 96, 56, 56), (96, 1, 7, 7))),
}


def every_kernel(name, architecture):
    """The kernels of all candidates of all engines, not only of those that the heuristics would list."""
    (dtype, outputs), target = GRAPHS[name], typical_target(architecture)
    net = Net(dtype)
    for tensor in outputs(net):
        tensor.set_output(True)
    for pick in net.graph.build_operation_graph(fe.create_handle(f"sm_{architecture}")).compilation.plan().picks:
        candidates = [pick.candidate]
        for engine in engines_for(pick.group, "gpu").values():
            with suppress(Declined):
                candidates += engine.candidates(pick.group, target)
        for candidate in candidates:
            yield from candidate.generate()


@pytest.mark.parametrize(
    ("name", "architecture"), [(name, each) for n, name in enumerate(GRAPHS) for each in ARCHITECTURES[n % 2]]
)
def test_every_candidate_fits(name, architecture):
    kernels = list(every_kernel(name, architecture))
    assert kernels
    for kernel in kernels:
        check_limits(kernel, typical_target(architecture))


@pytest.mark.parametrize(
    "architecture, fitting, exceeding, message",
    [
        (80, {"grid": (2**31 - 1,)}, {"grid": (2**31,)}, "2,147,483,648 blocks"),
        (80, {"grid": (1, 65535)}, {"grid": (1, 65536)}, "65,536 blocks"),
        (80, {"block": (1024,)}, {"block": (32, 33)}, "1,056 threads"),
        (80, {"shared_bytes": 166_912}, {"shared_bytes": 196_608}, "196,608 bytes of shared memory.*166,912"),
        (80, {"arguments": (bytes(32764),)}, {"arguments": (bytes(32765),)}, "32,765 bytes of parameters"),
        (89, {}, {"source": "#define CLUSTER_SIZE 2\n"}, "2 blocks in a cluster"),
        (90, {"source": "#define CLUSTER_SIZE 8\n"}, {"source": "#define CLUSTER_SIZE 16\n"}, "16 blocks in a cluster"),
        (86, {"grid": (6 * 82,), "is_cooperative": True}, {"grid": (6 * 82 + 1,)}, "493 blocks resident"),
        (90, {"grid": (264,), "is_cooperative": True}, {"shared_bytes": 120_000}, "264 blocks resident.*132"),
    ],
)
def test_check_support_names_the_limit(architecture, fitting, exceeding, message):
    backend, kernel = (
        offline_backend(architecture),
        replace(Kernel("probe", "", (1,), (256,), 0, (), (), ()), **fitting),
    )

    def check(kernel):
        backend.check_support(SavedPlan((), backend.target, (kernel,), "plan", (), ()))

    check(kernel)
    with pytest.raises(fe.GraphNotSupportedError, match=f"probe needs {message}"):
        check(replace(kernel, **exceeding))
