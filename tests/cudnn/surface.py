"""Lists the public names and signatures of cudnn-frontend, and how the drop-in differs from them.

With that package installed, `python tests/cudnn/surface.py` prints what `cudnn_frontend.json` holds. It needs no GPU.
"""

import ast
import inspect
import json
import re
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

CLASSES = ("pygraph", "Tensor", "tensor", "Handle", "Graph", "Node", "GraphContext", "knob")
OPS = {
    "ops": ("ops.causal_conv1d", "ops._causal_conv1d_update"),
    "experimental.ops": ("gemm.ops.swiglu_mlp", "ops.norm.rmsnorm", "ops.norm.layernorm"),
}


def parameters_of(function):
    """The names in order, with a * before those that go by keyword only, and an = after those that have a default."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ""
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in ("self", "cls")]
    return " ".join("*" * (p.kind is p.KEYWORD_ONLY) + p.name + "=" * (p.default is not p.empty) for p in named)


def surface():
    """Each public name with its parameters, or with its members if it is an enumeration."""
    import cudnn

    found = {}
    for name in (*cudnn.__all__, "handle", "datatypes", *cudnn._LAZY_OPTIONAL_IMPORTS):
        member = vars(cudnn).get(name)
        found[name] = parameters_of(member) if inspect.isfunction(member) else ""
        if hasattr(member, "__members__"):
            found[name] = list(member.__members__)
    for name in CLASSES:
        kind = getattr(cudnn, name)
        found[name] = parameters_of(kind) if inspect.isfunction(kind.__init__) else ""
        for member in (each for each in dir(kind) if not each.startswith("_")):
            is_function = inspect.isfunction(function := getattr(kind, member)) and name != "tensor"
            found[f"{name}.{member}"] = parameters_of(function) if is_function else ""
    found |= {f"pygraph.{name}": text for name, text in operations(cudnn)}
    for name, member in vars(cudnn.datatypes).items():
        if inspect.isfunction(member) and not name.startswith("_"):
            found[f"datatypes.{name}"] = parameters_of(member)
    for package, modules in OPS.items():
        functions = {name: text for module in modules for name, text in functions_in(module)}
        found |= {f"{package}.{name}": functions.get(name, "") for name in import_module(f"cudnn.{package}").__all__}
    return {"version": cudnn.__version__, "names": dict(sorted(found.items()))}


def operations(cudnn):
    """Most operations take *args and **kwargs, which tables and the compiled module's docstrings spell out."""
    tables = cudnn._pygraph
    common = "*name= *compute_data_type= *out_dims="
    for name, operands in cudnn.pygraph._POINTWISE_TENSOR_ARGS.items():
        yield name, " ".join([*operands, "*name= *compute_data_type="])
    for name, spec in tables._STRUCTURED_OPS.items():
        keywords = [*spec.get("keyword_inputs", ()), *spec.get("list_inputs", ())]
        keywords += ["adaptive"] * ("adaptive_op" in spec)
        positional = [] if name == "concatenate" else [*spec["inputs"], *spec.get("attrs", ())]
        keywords += spec["attrs"] if name == "concatenate" else []
        yield name, " ".join([*positional, *(f"*{each}" for each in keywords), common])
    for name, spec in tables._CAPTURED_OPS.items():
        compiled = re.findall(r"(\w+): ", getattr(cudnn._pybind_module.backend_graph, name).__doc__.split("\n")[0])
        more = [*spec.get("python_only_attrs", ()), *spec.get("python_only_in_kwargs", ())]
        keywords = [each for each in (*compiled, *more) if each not in (*spec["pos"], "name", "compute_data_type")]
        yield name, " ".join([*spec["pos"], *(f"*{each}=" for each in keywords), common])
    overload = cudnn._pybind_module.backend_graph.deserialize.__doc__.split("\n")[0]
    yield "deserialize", " ".join(f"*{each}=" for each in re.findall(r"(\w+): ", overload))


def functions_in(module):
    """From the source, as importing these needs packages for a GPU."""
    path = Path(find_spec("cudnn").origin).parent / f"{module.replace('.', '/')}.py"
    for node in ast.parse(path.read_text(encoding="utf-8")).body:
        if isinstance(node, ast.FunctionDef):
            given, required = node.args.args, len(node.args.args) - len(node.args.defaults)
            names = [each.arg + "=" * (position >= required) for position, each in enumerate(given)]
            yield node.name, " ".join([*names, *(f"*{each.arg}=" for each in node.args.kwonlyargs)])


def differences(names, module):
    """What a module lacks or refuses: a name, `name.MEMBER`, `name(parameter)`, or `name(...)` for another order."""
    found = []
    for name, theirs in names.items():
        ours = module
        for part in name.split("."):
            ours = getattr(ours, part, getattr(ours, "__dataclass_fields__", {}).get(part, found))
            ours = ours() if part == "Tensor" and name != part else ours  # some attributes are an instance's
        if ours is found or getattr(ours, "is_refusal", False):
            owner = name.rpartition(".")[0]
            found += [name] * (owner not in found)
        elif isinstance(theirs, list):
            found += [f"{name}.{member}" for member in theirs if member not in ours.__members__]
        elif theirs:
            found += [f"{name}({each})" for each in _unmatched(theirs.split(), ours)]
    return found


def _unmatched(theirs, function):
    ours = {each.strip("*="): each for each in parameters_of(function).split()}
    missing = [each.strip("*=") for each in theirs if each.strip("*=") not in ours]
    required = [
        each.strip("*=") for each in theirs if each.endswith("=") and ours.get(each.strip("*="), "=")[-1] != "="
    ]
    positional = [each.strip("=") for each in theirs if each[0] != "*" and each.strip("=") in ours]
    orders = getattr(function, "orders", [[name for name, each in ours.items() if each[0] != "*"]])
    return [*missing, *required, *["..."] * all(order[: len(positional)] != positional for order in orders)]


if __name__ == "__main__":
    print(json.dumps(surface(), indent=0))
