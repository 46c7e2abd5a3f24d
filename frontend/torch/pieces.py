"""Cuts a run of supported operators into consecutive graphs, where that lowers the peak of memory.

A graph holds its inputs, its outputs and its workspace for as long as it runs. Between two graphs, PyTorch frees what
is dead. So a backward pass in a few pieces drops saved tensors while its gradients grow.

A *step* is a GEMM or an attention with the nodes up to the next one. GEMMs in a row that share an operand, as a layer's
two gradients do, are one step. Cuts lie between steps, so epilogues stay fused.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from math import prod
from operator import getitem
from typing import NamedTuple

import numpy as np
from torch import fx

from frontend.ir.sizes import typical
from frontend.passes import chunk_operands

from . import attention, flex_translation, written_translation
from .aten import BROADCASTING
from .support import is_mutation, is_view, name_of
from .symbols import has_meta, meta_of
from .translation import dependencies

# Each graph costs host time, so the peak may exceed the least possible by this share, or by these bytes if more.
SLACK, SLACK_BYTES = 0.03, 2**25
# AOTAutograd's names for a graph's inputs, other than the results that a forward pass saved.
_HELD_BY_CALLER = re.compile(r"(primals|tangents|arg\d+)_\d+")
_GEMMS = ("mm", "bmm", "addmm", "baddbmm", "_grouped_mm", "convolution", "convolution_backward", "linear_loss")
_ANCHORS = {*_GEMMS, *attention.PAIR, *attention.OPERATORS, *flex_translation.OPERATORS, *written_translation.OPERATORS}


class _Lifetime(NamedTuple):
    first: int  # the step that makes a tensor; -1 for an input of the run
    last: int  # the last step that reads it; the number of steps if it outlives the run
    nbytes: int


def pieces_of(run: Sequence[fx.Node], inlined: Collection[fx.Node]) -> list[list[fx.Node]]:
    """Each piece is as long as the limit on memory allows, but ends where few bytes cross to the next."""
    steps = _steps(run, inlined)
    count = max(steps.values()) + 1
    memory = _Memory(list(_lifetimes(steps, count, inlined)), count)
    least = max(next(memory.peaks_from(step)) for step in range(count))
    limit, cuts = least + max(SLACK * least, SLACK_BYTES), [0]
    while (start := cuts[-1]) < count:
        ends = [end for end, peak in enumerate(memory.peaks_from(start), start + 1) if peak <= limit]
        far = [end for end in ends if 2 * end > start + ends[-1]]
        cuts.append(count if count in ends else min(reversed(far), key=memory.crossing.__getitem__))
    pieces = ([node for node in run if start <= steps[node] < end] for start, end in pairwise(cuts))
    return list(filter(None, pieces))  # all the work before the first GEMM may have moved


class _Memory:
    """Estimates the bytes that pieces hold. It assumes that kernels store just what another step or run reads."""

    def __init__(self, lifetimes: Sequence[_Lifetime], count: int) -> None:
        self._dying: list[list[_Lifetime]] = [[] for _ in range(count + 1)]
        self._made = np.zeros(count)
        self._held = np.zeros(count + 1)  # before each step
        self.crossing = np.zeros(count + 1)  # the part of that which the run both makes and uses up
        for each in lifetimes:
            self._dying[each.last].append(each)
            self._held[each.first + 1 : each.last + 1] += each.nbytes
            if each.first >= 0:
                self._made[each.first] += each.nbytes
                self.crossing[each.first + 1 : each.last + 1] += each.nbytes if each.last < count else 0

    def peaks_from(self, start: int) -> Iterator[float]:
        """The peak of each piece that begins at a step, from the shortest to the longest."""
        outputs, workspace = 0.0, np.zeros(len(self._made))
        for step in range(start, len(self._made)):
            outputs += self._made[step]
            for first, _, nbytes in self._dying[step]:
                if first >= start:
                    outputs -= nbytes
                    workspace[first : step + 1] += nbytes
            yield self._held[start] + outputs + workspace.max()


def _steps(run: Sequence[fx.Node], inlined: Collection[fx.Node]) -> dict[fx.Node, int]:
    """An update of an input moves up to the last step that it waits for, as only within a graph is it in place."""
    steps, step, latest = dict[fx.Node, int](), 0, set[fx.Node]()
    for position, node in enumerate(run):
        if name_of(node) in _ANCHORS:
            operands = {_source(operand, inlined) for operand in node.all_input_nodes} & steps.keys()
            step += position > 0 and latest.isdisjoint(operands) and not _reads_chunks(node)
            latest = operands
        steps[node] = steps[node.args[0]] if node.target is getitem else step
    if not any(map(is_mutation, run)):
        _move_pointwise(steps, inlined)
    for copy in filter(is_mutation, run):
        destination, source = copy.args[:2]
        earlier = {*_readers(destination, inlined), *_readers(source, inlined), source} - {copy}
        steps[copy] = min(steps[copy], max(steps.get(node, step) for node in earlier))
    return steps


def _move_pointwise(steps: dict[fx.Node, int], inlined: Collection[fx.Node]) -> None:
    """Pointwise work joins the step that gives its operands. Work on the run's inputs alone joins its first reader."""
    recomputed = dict[fx.Node, None]()
    for node in steps:
        if name_of(node) in BROADCASTING:
            operands = (_source(operand, inlined) for operand in node.all_input_nodes)
            sources = [x for x in operands if x in steps and x not in recomputed]
            if not sources:
                recomputed[node] = None
            elif any(typical(meta_of(x).size) == typical(meta_of(node).size) for x in sources):
                steps[node] = max(map(steps.__getitem__, sources))
    for node in reversed(recomputed):
        steps[node] = min((steps[reader] for reader in _readers(node, inlined) if reader in steps), default=steps[node])


def _source(node: fx.Node, inlined: Collection[fx.Node]) -> fx.Node:
    """What a tensor is a view of, or else itself."""
    while node in inlined and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return node


def _reads_chunks(gemm: fx.Node) -> bool:
    """Whether an operand is a huge pointwise function of inputs. A graph that also computes it takes it in chunks."""
    huge, pending = set[fx.Node](), gemm.all_input_nodes if name_of(gemm) == "mm" else []
    while pending:
        if (node := pending.pop()) not in huge and has_meta(node) and _nbytes(node) >= chunk_operands.MIN_BYTES:
            huge.add(node)
            pending += node.all_input_nodes if is_view(node) or name_of(node) in BROADCASTING else []
    computed = [node for node in huge if node.op != "placeholder" and not is_view(node)]
    return bool(computed) and all(name_of(node) in BROADCASTING for node in computed)


def _lifetimes(steps: dict[fx.Node, int], count: int, inlined: Collection[fx.Node]) -> Iterator[_Lifetime]:
    touched = set[fx.Node]()
    for node in steps:
        for each in dependencies(node, inlined, touched):
            touched.add(each)
    for node in touched:
        if node in inlined or is_mutation(node) or not has_meta(node):
            continue
        first, last = steps.get(node, -1), count
        if not _HELD_BY_CALLER.fullmatch(node.name):
            last = max((steps.get(reader, count) for reader in _readers(node, inlined)), default=first)
        if first < last:
            yield _Lifetime(first, last, _nbytes(node))


def _readers(node: fx.Node, inlined: Collection[fx.Node]) -> set[fx.Node]:
    """The nodes that read a tensor, directly or through views."""
    readers, pending = set[fx.Node](), list(node.users)
    while pending:
        if (user := pending.pop()) not in readers:
            readers.add(user)
            pending += user.users if user in inlined else ()
    return {reader for reader in readers if reader not in inlined}


def _nbytes(node: fx.Node) -> int:
    x = meta_of(node)
    return int(x.dtype.itemsize) * prod(typical(size) for size, step in zip(*x[:2], strict=True) if typical(step))
