"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


@pytest.mark.parametrize("name", PAGES)
def test_page(name):
    text = PAGES[name].read_text("utf-8")
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, {})
    targets = re.findall(r"\]\(([\w./]+)[#)]", text)
    assert [target for target in targets if not (PAGES[name].parent / target).exists()] == []
