"""A quick run of the graph fuzzer, and checks that it and the sanitizer's specimens leave nothing out."""

import re

import pytest

import frontend as fe
from frontend.backends.gpu.driver.nvrtc import _headers
from frontend.declaration.kinds import KINDS
from frontend.planner.engines import selectable
from tests.fuzz import integers
from tests.fuzz.check import SHAPES, check
from tests.fuzz.elementwise import EXACT, INEXACT
from tests.fuzz.generate import generate
from tests.sanitize.specimens import SPECIMENS

ELEMENTS = 1024


def check_seed(seed, handle):
    try:
        return check(seed, handle, plans=1, elements=ELEMENTS)
    except Exception as error:
        error.add_note(f"python -m tests.fuzz {handle.device} --count 1 --plans 1 --elements {ELEMENTS} --first {seed}")
        raise


def test_every_kind_of_node_on_the_cpu():
    """Drawing is quicker than checking, so a later seed is checked only if it brings a new kind."""
    handle, unseen = fe.create_handle("cpu"), {f"node {kind}" for kind in KINDS} | set(SHAPES)
    for seed in range(45):
        unseen -= check_seed(seed, handle).keys()
    for seed in range(45, 6000, len(SHAPES)):  # those of static graphs
        if unseen and unseen & {f"node {node.kind}" for node in generate(seed, ELEMENTS).graph.declaration.nodes}:
            unseen -= check_seed(seed, handle).keys()
    assert not unseen


def test_the_fuzzer_knows_every_pointwise_mode():
    assert {*EXACT, *INEXACT, *integers.POINTWISE, "GEN_INDEX", "NOT_SET"} == set(fe.PointwiseMode_t.__members__)


@pytest.mark.parametrize("seed", range(9))
def test_kernels(device_handle, seed):
    assert check_seed(seed, device_handle)["plans"] == 1


def test_the_specimens_cover_every_engine_and_header():
    handle, engines, sources = fe.create_handle("sm_90"), set(), []
    for specimen in SPECIMENS.values():
        plan = specimen.planned(handle).graph.compilation.plan()
        engines |= {pick.candidate.engines[0] for pick in plan.picks}
        sources += [kernel.source for kernel in plan.all_kernels]
    unused = dict(_headers())
    for source in sources:  # which grows
        sources += [unused.pop(name) for name in re.findall(r'"(\w+\.cuh)"', source) if name in unused]
    assert set(selectable()) <= engines
    assert not list(unused), "add a specimen to tests/sanitize/specimens.py"
