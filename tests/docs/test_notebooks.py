"""The tutorials run. They use no magics, so their cells need no Jupyter, which would take long to install and start."""

import ast
import json
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import frontend as fe

NOTEBOOKS = sorted(Path(__file__).parents[2].glob("samples/notebooks/*.ipynb"))


def run_cell(source, variables):
    """Returns what a notebook would show: the value of a last expression."""
    module = ast.parse(source)
    last = module.body.pop().value if isinstance(module.body[-1], ast.Expr) else ast.parse("None", mode="eval").body
    exec(compile(module, "cell", "exec"), variables)
    return eval(compile(ast.Expression(last), "cell", "eval"), variables)


def marked(path):
    return pytest.param(
        path, id=path.stem, marks=[pytest.mark.download] * ("from_pretrained" in path.read_text("utf-8"))
    )


@pytest.mark.parametrize("path", [marked(path) for path in NOTEBOOKS])
def test_notebook(path, monkeypatch):
    cells = [cell for cell in json.loads(path.read_text("utf-8"))["cells"] if cell["cell_type"] == "code"]
    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", plt.close)
    variables = {}
    for cell in cells:
        shown = run_cell("".join(cell["source"]), variables)
        assert shown._repr_mimebundle_() if isinstance(shown, fe.Graph) else repr(shown)

    assert "np.testing.assert_" in "".join(cells[-1]["source"])
    assert any(kind.startswith("image/") for c in cells for output in c["outputs"] for kind in output.get("data", ()))
