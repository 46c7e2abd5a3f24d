"""What an editor or a notebook offers after a chained call."""

import inspect
import re

import pytest

import frontend as fe

BUILDERS = ["Graph", *(name for name in fe.__all__ if name.endswith("_attributes"))]


def returns_itself(method):
    return re.search(r"\b(Same|Self)$", str(method.__annotations__.get("return")))


@pytest.mark.parametrize("builder", BUILDERS)
def test_every_method_is_offered_after_every_setter(builder):
    import jedi

    members = inspect.getmembers(getattr(fe, builder), inspect.isfunction)
    methods = {name: f for name, f in members if name[0] != "_" and f.__module__.startswith("frontend")}
    chained = [name for name, f in methods.items() if name.startswith("set_") or returns_itself(f)]
    # A setter that loses the type loses it for the rest of its chain. Jedi gives up on long ones.
    chains = ["().".join([builder, *chained[start : start + 4], ""]) for start in range(0, len(chained), 4)]
    script = jedi.Script("\nfe.".join(["import frontend as fe", *chains]))
    assert "set_name" in chained
    for line, chain in enumerate(chains, start=2):
        assert methods.keys() <= {completion.name for completion in script.complete(line)}, chain
