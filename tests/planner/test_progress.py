import io

import pytest

from frontend.planner import progress


@pytest.mark.parametrize(("is_terminal", "quiet"), [(True, 0), (True, 60), (False, 0)])
def test_only_a_long_loop_on_a_terminal_shows_its_progress(monkeypatch, is_terminal, quiet):
    monkeypatch.setattr("sys.stderr", stream := type("Stream", (io.StringIO,), {"isatty": lambda _: is_terminal})())
    monkeypatch.setattr(progress, "QUIET_SECONDS", quiet)
    assert list(progress.progress("ab", "Working")) == ["a", "b"]
    lines = ["Working: 0 of 2, 0 s", "Working: 1 of 2, 0 s", ""] if is_terminal and not quiet else []
    assert [line.strip() for line in stream.getvalue().split("\r")[:-1]] == lines
