"""The CPU's engines. Each rewrites a group's nodes into nodes that NumPy evaluates."""

from collections.abc import Callable

from frontend.backends.algorithms import fft, winograd
from frontend.backends.algorithms.explicit_attention import explicit_attention
from frontend.backends.algorithms.im2col import explicit_gemm
from frontend.enums import NumericalNote_t
from frontend.ir import Node
from frontend.ir.group import Group
from frontend.ops.attention.primitive import Attention
from frontend.ops.contraction import Contraction
from frontend.planner.candidate import Candidate
from frontend.planner.engines import Engine, register


def _register(
    name: str,
    rewrite: Callable[[Node], list[Node]],
    takes: Callable[[Group], bool],
    notes: frozenset[NumericalNote_t] = frozenset(),
) -> None:
    def candidates(group: Group, target: None) -> list[Candidate]:
        nodes = [part for node in group.nodes for part in rewrite(node)]
        return [Candidate((name,), None, len(nodes) + len(notes), lambda _: nodes, notes)]  # the plainest ranks first

    register(Engine(name, takes, candidates, platform="cpu"))  # its twin on the GPU makes it selectable


def _direct(node: Node) -> list[Node]:
    return explicit_attention(node) if isinstance(node.op, Attention) else [node]


_register("direct", _direct, lambda group: True)
_register("explicit_gemm", explicit_gemm, lambda group: group.is_anchored_by(Contraction))
_register("winograd", winograd.winograd, lambda group: group.is_anchored_by(Contraction), winograd.NOTES)
_register("fft", fft.by_numpy, lambda group: group.is_anchored_by(Contraction), fft.NOTES)
