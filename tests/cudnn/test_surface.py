"""The drop-in's names and signatures against those of cudnn-frontend's wheel, which `cudnn_frontend.json` records."""

import json
import re
import subprocess
import sys
from fnmatch import fnmatchcase
from importlib.metadata import distributions
from pathlib import Path

import pytest

import frontend.cudnn as cudnn

from . import surface

HERE = Path(__file__).parent
WHEEL = json.loads((HERE / "cudnn_frontend.json").read_text(encoding="utf-8"))


def documented():
    """The names and patterns in the last column of the manual's table."""
    page = (HERE.parents[1] / "docs" / "cudnn.md").read_text(encoding="utf-8")
    section = page.partition("## What is missing")[2].partition("\n## ")[0]
    cells = [line.split("|")[-2] for line in section.splitlines() if line.startswith("|")]
    return re.findall(r"`([^`]+)`", " ".join(cells))


def test_the_manual_lists_each_difference_and_nothing_that_works():
    patterns, differences = documented(), surface.differences(WHEEL["names"], cudnn)
    assert cudnn.__version__ == WHEEL["version"]
    assert [name for name in differences if not any(fnmatchcase(name, pattern) for pattern in patterns)] == []
    assert [pattern for pattern in patterns if not any(fnmatchcase(name, pattern) for name in differences)] == []
    working = WHEEL["names"].keys() - differences
    assert [name for name in working if any(fnmatchcase(name, pattern) for pattern in patterns)] == []


def test_each_kind_of_difference_is_noticed():
    names = {"nothing": "", "heur_mode": ["A", "C"], "set_stream": "stream handle", "get_stream": "handle= *more="}
    expected = ["nothing", "heur_mode.C", "set_stream(...)", "get_stream(more)", "get_stream(handle)"]
    assert surface.differences(names, cudnn) == expected


@pytest.mark.skipif(
    [each.version for each in distributions(name="nvidia-cudnn-frontend")][:1] != [WHEEL["version"]],
    reason=f"needs nvidia-cudnn-frontend {WHEEL['version']}",
)
def test_the_record_is_the_wheels():
    printed = subprocess.run([sys.executable, surface.__file__], capture_output=True, text=True, check=True).stdout
    assert json.loads(printed) == WHEEL
