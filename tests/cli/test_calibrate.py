"""Tables of costs: fitting one, planning with it, and keeping it apart from others in the caches."""

import functools
import json
import math
import re
from dataclasses import replace
from importlib import import_module
from itertools import islice
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

import frontend as fe
from frontend.backends.gpu.arch import tables
from frontend.backends.gpu.arch.target import typical_target
from frontend.backends.gpu.backend import CudaBackend
from frontend.cli import app, calibration_graphs
from frontend.cli.fitting import Trial
from frontend.planner.autotune import record_names

COMMAND = import_module("frontend.cli.calibrate")  # whose name its function hides
CARD = "A Card 80GB"
OTHER_CARD = {"bytes_per_microsecond": 1e6, "wgmma.LATENCY": 4000.0, "wgmma.START": 12e3, "tiling.PARTIAL_BYTES": 60.0}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FRONTEND_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("FRONTEND_COSTS", raising=False)


def write(path, coefficients, architecture=90):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"device": CARD, "architecture": architecture, "coefficients": coefficients}))
    return path


def opened():
    return tables.with_table(typical_target(90), CARD)


def matmul(handle):
    graph = fe.Graph().set_io_data_type(fe.DataType_t.HALF)
    a, b = (graph.tensor(fe.Tensor_attributes(dim=dims)) for dims in [(256, 8192), (8192, 512)])
    (a @ b).set_output(True)
    return graph.build_operation_graph(handle).compilation


def calibrate_on(monkeypatch, coefficients, *options):
    """Runs the command on a card whose kernels take just the time that the models give with these coefficients."""
    card = fe.create_handle("sm_90").backend.target.with_coefficients(coefficients)

    @functools.cache
    def times(group, engine):
        return {each.key: each.microseconds for each in Trial(group).candidates(engine, card)}

    def time(_, plans):
        return [
            times(group, each.engines[0]).get(each.key, math.inf) for plan in plans for group, each, *_ in plan.picks
        ]

    handle = fe.Handle(CudaBackend("cuda:0", opened(), SimpleNamespace(model=CARD, runs_cubins=False)))
    monkeypatch.setattr(CudaBackend, "time", time)
    monkeypatch.setattr(fe, "create_handle", lambda _: handle)
    monkeypatch.setattr(COMMAND, "TIMING_SHARE", 0)
    kinds = [(calibration_graphs.Layer.matmul, fe.DataType_t.BFLOAT16)] * 5
    for module in (COMMAND, calibration_graphs):
        monkeypatch.setattr(module, "KINDS", kinds)
    return CliRunner().invoke(app, ["calibrate", *options], catch_exceptions=False).stdout


def test_calibrate_finds_another_cards_coefficients(monkeypatch):
    text = calibrate_on(monkeypatch, OTHER_CARD)
    before, after = map(float, re.search(r"error was ([\d.]+)%, and is ([\d.]+)%", text).groups())
    assert after < before / 3 and f"Wrote {tables.own_path(CARD)}" in text
    fitted, stated = opened().coefficients, typical_target(90).coefficients
    assert fitted["bytes_per_microsecond"] < 0.7 * stated["bytes_per_microsecond"]
    assert fitted["reduction.MEMORY"] == stated["reduction.MEMORY"]  # on which no matmul bears


def test_a_fit_that_is_no_better_is_not_written(monkeypatch):
    monkeypatch.setattr(Trial, "find_slopes", lambda *_: None)
    monkeypatch.setattr(COMMAND, "improved", lambda _, start, __: start.with_coefficients(OTHER_CARD))
    assert "no table was written" in calibrate_on(monkeypatch, {})
    assert opened() == typical_target(90)


@pytest.mark.parametrize("device", ["cpu", "sm_90"])
def test_calibrate_needs_a_gpu(device):
    result = CliRunner().invoke(app, ["calibrate", "--device", device])
    assert result.exit_code == 1 and "needs a GPU" in result.stderr


def test_each_kind_of_layer_plans():
    for graph in islice(calibration_graphs.graphs(), len(calibration_graphs.KINDS)):
        assert graph.build_operation_graph(fe.create_handle("sm_90")).compilation.choices.choices


@pytest.mark.gpu
def test_calibrate_on_a_gpu(tmp_path):
    result = CliRunner().invoke(app, ["calibrate", "--seconds", "1", "-o", str(tmp_path / "table.json")])
    assert result.exit_code == 0 and int(re.search(r"Timed (\d+) candidates", result.stdout)[1]) > 30


def test_a_table_changes_plans_and_has_its_own_records(tmp_path, monkeypatch):
    plain = fe.create_handle("sm_90")
    monkeypatch.setenv("FRONTEND_COSTS", str(write(tmp_path / "table.json", {"tiling.PARTIAL_BYTES": 200, "gone": 1})))
    handles = plain, fe.create_handle("sm_90")
    assert fe.create_handle("sm_80").backend.target == typical_target(80)
    assert len({matmul(handle).plan().name for handle in handles}) == 2
    assert len({repr(handle.backend.target) for handle in handles}) == 2  # which is in the key of torch.compile's plans
    cards = (
        fe.Handle(replace(handle.backend, device=SimpleNamespace(model=CARD, runs_cubins=False))) for handle in handles
    )
    assert len({name for card in cards for name in record_names(matmul(card).choices)}) == 2


def test_the_users_table_comes_before_the_shipped_one_and_outlasts_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "SHIPPED", tmp_path / "cards")
    write(tables.SHIPPED / "a-card-80gb.json", {"megahertz": 1000})
    assert opened().megahertz == 1000
    write(tables.own_path(CARD), {"megahertz": 2000})
    CliRunner().invoke(app, ["cache", "clear"], catch_exceptions=False)
    assert opened().megahertz == 2000 and fe.create_handle("sm_90").backend.target == typical_target(90)


@pytest.mark.parametrize("damage", ["", "[]", {"megahertz": 0}, {"wgmma.LATENCY": float("nan")}, {"megahertz": "fast"}])
def test_a_damaged_table_is_named(damage):
    path = write(tables.own_path(CARD), damage)
    if isinstance(damage, str):
        path.write_text(damage)
    with pytest.raises(fe.FrontendError, match=re.escape(str(path))):
        opened()


@pytest.mark.parametrize("card", ["NVIDIA H100 80GB HBM3", "NVIDIA H200"])
def test_a_shipped_table_has_every_coefficient(card):
    table = tables.Table.model_validate_json(tables.table_path(card).read_bytes())
    assert table.device == card and table.coefficients == tables.with_table(typical_target(90), card).coefficients
    assert table.coefficients != typical_target(90).coefficients
