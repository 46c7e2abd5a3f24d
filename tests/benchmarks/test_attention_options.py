"""The benchmark of attention's options, with tiny sizes on the CPU."""

import sys

import pytest
import torch

import frontend.cudnn
from benchmarks.attention_options import tables
from benchmarks.attention_options.__main__ import kept
from benchmarks.attention_options.measure import measure
from benchmarks.attention_options.problem import Problem
from benchmarks.attention_options.rows import ROWS
from benchmarks.peers import allow_tf32


@pytest.fixture(autouse=True)
def default_precision():
    before = torch.backends.cudnn.allow_tf32
    yield
    allow_tf32(False)
    torch.backends.cudnn.allow_tf32 = before


def measured(name, *peers):
    messages = [each for each in measure(name, list(peers), 1, "cpu", True, {}) if isinstance(each, dict)]
    return {key: value for message in messages for key, value in message.items()}


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.skipif(torch.cuda.is_available(), reason="the drop-in would put its handle on the GPU")
def test_each_row_is_stated_rightly_for_us_and_for_cudnn(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "cudnn", frontend.cudnn)
    record = measured(name, "ours", "cudnn")
    assert all(record[f"{way}/{each}"].get("us") for way in ROWS[name].passes for each in ("ours", "cudnn")), record


def test_a_wrong_result_has_no_time(monkeypatch):
    monkeypatch.setattr(Problem, "visible", lambda problem: problem.lengths.view(-1, 1, 1, 1) > 0)  # hides no key
    record = measured("causal_setter", "ours")
    assert "is off by" in record["forward/ours"]["refused"] and "us" not in record["forward/ours"]
    assert tables.has_our_failure({"causal_setter": record})


def test_stored_peers_are_shown_beside_a_new_time_of_ours():
    old = {"machine": "A card.", "forward/ours": {"us": 9.0}, "forward/sdpa": {"us": 6.0}, "forward/flex": {}}
    record = kept(old, ["ours"]) | {"forward/ours": {"us": 4.0}}
    (text,) = tables.blocks({"paged_prefill": record}).values()
    assert "| paged_prefill | forward | 6.0 | 4.0 | 1.50 |" in text and "earlier run: A card." in text
