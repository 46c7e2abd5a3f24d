"""The manual's examples run and print what it says, its links lead somewhere, and its reference is up to date."""

import json
import re
import runpy
import shlex
import tomllib
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import frontend as fe
from frontend.backends import register_engines
from frontend.cli import app
from frontend.declaration.kinds import KINDS
from frontend.planner import engines

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "samples/README.md", *sorted(ROOT.glob("docs/*.md"))]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]


def name_of(path):
    return str(path.relative_to(ROOT))


@pytest.fixture
def users_files(tmp_path, monkeypatch):
    """Those that the commands name."""
    monkeypatch.chdir(tmp_path)
    graph = fe.Graph()
    graph.relu(graph.tensor_like(x := np.ones(8, np.float32))).set_output(True)
    Path("model.json").write_text(graph.to_json(), "utf-8")
    np.save("image.npy", x)
    model = '<ir_version: 8, opset_import: ["" : 17]> model (float[batch] x) => (float[batch] y) { y = Relu(x) }'
    onnx.save(onnx.parser.parse_model(model), "model.onnx")


def run_command(command):
    """A test cannot install, test or serve notebooks, so there only what they name is checked."""
    match shlex.split(command, comments=True):
        case ["frontend", *arguments]:
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
            assert result.exit_code == 0, result.output
        case ["pip", "install", *_, project]:
            assert set(re.fullmatch(r"\.\[(.*)\]", project)[1].split(",")) <= EXTRAS.keys()
        case ["pytest", *arguments] | ["jupyter", "lab", *arguments]:
            assert all((ROOT / argument).exists() for argument in arguments if "/" in argument)
        case ["python", "-m", module, *_] if module.startswith("tests."):
            assert (ROOT / f"{module.replace('.', '/')}.py").exists()
        case _:
            pytest.fail(f"no test runs `{command}`")


@pytest.fixture
def own_registries():
    """Examples register a kind of node and an engine, which other tests must not see."""
    register_engines()  # which runs only once, and so must fill the real table
    with patch.dict(KINDS), patch.object(engines, "ENGINES", list(engines.ENGINES)):
        yield


def blocks_of(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_code_blocks(page, users_files, own_registries, capsys):
    variables, printed = {"__name__": "example"}, ""
    for language, block in blocks_of(page):
        if language == "python":
            exec(block, variables)
            printed = capsys.readouterr().out
        elif language == "sh":
            for command in re.split(r"&&|\n", block.strip()):
                run_command(command)
        else:
            assert (language, block) == ("text", printed)


def test_the_example_engine_computes_outer_products(device_handle, own_registries):
    (example,) = (block for _, block in blocks_of(ROOT / "docs/architecture.md") if "engines.register(" in block)
    exec(example, {"__name__": "example"})
    graph = fe.Graph().set_io_data_type(fe.DataType_t.FLOAT).select_engines(["outer_product"])
    a = graph.tensor(fe.Tensor_attributes(name="a", dim=(fe.Dim("rows", min=17, max=64), 1)))
    b = graph.tensor(fe.Tensor_attributes(name="b", dim=(1, 50), stride=(100, 2)))
    (a @ b).set_output(True).set_name("c")

    assert graph.build(device_handle).get_plan_name_at_index(0).startswith("outer_product")
    for rows in (17, 64):
        x, y = np.arange(rows, dtype="f").reshape(rows, 1), np.arange(-20, 30, dtype="f").reshape(1, 50)
        np.testing.assert_array_equal(graph.run({"a": x, "b": y})["c"], x @ y)


def markdown_of(path):
    text = path.read_text("utf-8")
    if path.suffix == ".md":
        return re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    return "\n".join("".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "markdown")


def test_links():
    for page in (*PAGES, *ROOT.glob("samples/notebooks/*.ipynb")):
        for path, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", markdown_of(page)):
            target = page.parent / path if path else page
            assert target.exists(), f"{name_of(page)} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", markdown_of(target), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in anchors, f"{name_of(page)} links to {path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"({name_of(page)})" not in PAGES[0].read_text("utf-8")] == []


def test_the_reference_is_up_to_date():
    """Writing it also insists on a docstring for every method."""
    generated = runpy.run_path(ROOT / "docs/reference.py")["page"]()
    assert generated == (ROOT / "docs/reference.md").read_text("utf-8"), "run `python docs/reference.py`"
