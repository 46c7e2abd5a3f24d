import pytest

import frontend as fe
from frontend.backends.gpu.driver import nvrtc
from frontend.planner import tracing


@pytest.fixture
def only_own_class(monkeypatch):
    """Plans no class ahead, as the emulator would compile them all."""
    monkeypatch.setattr(tracing, "points_near", lambda *_: ())


@pytest.fixture
def offline(monkeypatch):
    """Plans for Hopper, and compiles nothing."""
    monkeypatch.setattr(nvrtc, "cubins", lambda sources, _: dict.fromkeys(sources, b"code"))
    return fe.create_handle("sm_90")
