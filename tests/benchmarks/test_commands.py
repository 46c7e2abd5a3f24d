"""The benchmarks of models and of changing shapes run, with tiny sizes on the CPU."""

import subprocess
import sys
from pathlib import Path

import pytest

import frontend as fe
from benchmarks import attention_fp8, large_filters, linear_cross_entropy, onnx_bert, quantized
from benchmarks.records import load
from benchmarks.zoo import jobs
from benchmarks.zoo.jobs import GIGABYTES
from benchmarks.zoo.measure import Step

ROOT = Path(__file__).parents[2]
LIBRARIES = {
    "stable_diffusion_unet": "diffusers",
    "swin_tiny": "timm",
    "efficientnet_training": "timm",
    "resnet50_defaults": "torchvision",
}


def benchmark(name, folder, *arguments):
    """Returns the records, and what was printed."""
    path = folder / "results.json"
    command = [sys.executable, "-m", f"benchmarks.{name}", "--device=cpu", "--small", f"--results={path}", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout, done.stderr, load(path))
    return load(path), done.stdout


@pytest.mark.parametrize("job", GIGABYTES)
def test_each_job_of_the_zoo_takes_a_step(job):
    pytest.importorskip(LIBRARIES.get(job, "transformers"))
    samples = Step(getattr(jobs, job), "eager", "cpu", small=True).samples(steps=1)
    assert ("gradient_error" in samples) == job.endswith("training")
    assert all(each.isfinite().all() and each.any() for each in samples.values())


def test_zoo(tmp_path):
    records, printed = benchmark("zoo", tmp_path, "--jobs=llama_training", "--peers=ours")
    record, warm = records["llama_training/ours"], records["llama_training/ours/warm"]
    assert record["first_step_s"] > record["step_us"] / 1e6 > 0
    assert (record["cached_graphs"], warm["cached_graphs"]) == (0, record["dynamo_graphs"])
    assert (warm["error"], warm["gradient_error"]) == (record["error"], record["gradient_error"])
    assert record["dynamo_graphs"] > 0 and record["error"] < 0.01 and record["gradient_error"] < 0.05
    assert f"| llama_training | {record['step_us']:,.0f} |" in printed


def test_decoding(tmp_path):
    records, printed = benchmark("decoding", tmp_path, "--jobs=llama_batch1", "--peers=fluent")
    (record,) = records.values()
    assert record["error"] < 0.02 and record["bytes"] > 0
    assert f"| llama_batch1, fluent | {record['step_us']:,.0f} |" in printed


def test_changing_shapes(tmp_path):
    records, printed = benchmark("shapes", tmp_path, "--parts=changing", "--jobs=bert", "--peers=ours", "--steps=3")
    (record,) = records.values()
    assert (len(record["first_s"]), len(record["steps_ms"])) == (4, 3)
    assert record["dynamo_graphs"] > 0 and record["error"] < 0.02
    assert f"| bert | Ours | {record['mean_ms']:,.1f} |" in printed


def test_named_sizes_memory_and_planning(tmp_path):
    records, printed = benchmark("shapes", tmp_path, "--jobs=layer,network,this")
    assert [row["size"] for row in records["gpu/layer"]["rows"]] == [1, 3, 6]
    assert records["host/layer"]["new_us"] > 0
    assert records["memory/network"]["rows"][-1]["shapes"] == 10
    assert records["planning/this"]["generated"] == records["planning/this"]["distinct"] > 0
    assert printed.count("\n| --- |") == len(records) == 4


def test_linear_cross_entropy(tmp_path):
    linear_cross_entropy.main(path := tmp_path / "results.json", "cpu", small=True, peers="ours,eager", stored=[0])
    (table,) = load(path)["linear cross entropy"]["tables"]
    assert [row["Contender"] for row in table] == ["ours", "eager", "ours, 0 MiB stored"]
    assert all(0 < float(row["Error"]) < 0.01 for row in table)


def test_quantized(tmp_path):
    quantized.main(path := tmp_path / "results.json", "cpu", small=True)
    (table,) = load(path)["quantized weights"]["tables"]
    assert [row["Weights"] for row in table] == list(quantized.FORMATS)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_attention_fp8(tmp_path):
    attention_fp8.main(path := tmp_path / "results.json", "cpu", small=True)
    prompts, decoding = load(path)["attention on FP8"]["tables"]
    assert "Our FP8 (µs)" in prompts[0] and "FP8 K and V (µs)" in decoding[0]


def test_onnx_bert():
    _, record = onnx_bert.measure((2, 12), "exact", ["onnx23"], "cpu", small=True)
    assert [row["Contender"] for row in record["rows"] if 0 < float(row["Error"]) < 0.01] == ["onnx23"]


@pytest.mark.parametrize("name", large_filters.WORKLOADS)
def test_the_contenders_on_large_filters_agree(name):
    row = large_filters.WORKLOADS[name] | {"dtype": "float32"}
    if len(row["x"]) == 3:
        row |= {"x": [2, 3, 64], "w": [3, 1, 64], "pre_padding": [63], "transforms": [128]}
    else:
        row |= {"x": [2, 3, *row["x"][2:]], "w": [3, *row["w"][1:]]}
    inputs = large_filters.inputs_of(row, "cpu")
    graph, (*tensors, result) = large_filters.declared(row, inputs)
    ours = graph.select_engines(["fft"]).run(dict(zip(tensors, inputs, strict=True)), fe.create_handle("cpu"))[result]
    for theirs in (large_filters.by_taps(row, *inputs), large_filters.by_fft(row, row["transforms"][0], *inputs)):
        assert (ours - theirs).abs().max() < 1e-4
