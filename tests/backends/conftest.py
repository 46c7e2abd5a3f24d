"""Fixtures that run a chosen candidate."""

import re
from dataclasses import replace

import pytest

import frontend as fe
from frontend.planner.selection import Selection
from tests.helpers import assert_equal


@pytest.fixture
def all_tiles(monkeypatch):
    """Offers every tile, not only those that the cost model ranks first."""
    monkeypatch.setattr("frontend.backends.gpu.gemm.tiling.CANDIDATES", 1000)


@pytest.fixture
def select_candidates(monkeypatch):
    """Keeps plans to the candidates whose names match a pattern."""

    def select(pattern):
        monkeypatch.setattr(Selection, "objection", lambda _, __, candidate: not re.search(pattern, candidate.name))

    return select


@pytest.fixture
def check(device_handle, monkeypatch, select_candidates):
    """Runs the best candidate whose name matches a pattern, or on a GPU many of them. Splits of K need many `sms`."""

    def run(net, pattern, Y, y, sms=None):
        backend = device_handle.backend
        handle = fe.Handle(replace(backend, target=replace(backend.target, sms=sms))) if sms else device_handle
        plans = 6 if device_handle.device.startswith("cuda") else 1
        select_candidates(pattern)
        monkeypatch.setattr("frontend.planner.choices.RANKED_PLANS", dict.fromkeys(net.graph._selection.modes, plans))
        for index, results in net.each_plan(handle, Y):
            assert re.search(pattern, net.graph.get_plan_name_at_index(index))
            assert_equal(results[Y], y.numpy().astype(net.dtype), net.graph.explain())

    return run
