"""Decides which nodes of an FX graph we run, and gives the reason for each that is left to PyTorch."""

from operator import getitem

from torch import fx

from frontend.errors import FrontendError
from frontend.ir.sizes import is_fixed

from .aten import MAX_FOLDED
from .bundles import BUNDLE, PART
from .dropout import SEEDS
from .graph_function import RUN_PASS
from .settings import Settings
from .support import does_no_work, is_mutation, is_sized_on_cpu, is_view, name_of, refusal, results_of
from .symbols import has_meta, meta_of
from .translation import Translation

# Only PyTorch can use its generator, a pass of a user's graph runs our kernels by itself, and bundles take no work.
_NO_FALLBACKS = (getitem, SEEDS, RUN_PASS, BUNDLE, PART)
_WOULD_PIN = "it runs on the CPU at sizes that change, and the GPU's plans would be made again for each"


def reason_of(error: Exception) -> str:
    return str(error) if isinstance(error, FrontendError) else f"its translation failed with {error!r}"


def classified(graph: fx.Graph, settings: Settings, reasons: dict[str, str]) -> tuple[set[fx.Node], set[fx.Node]]:
    """The nodes that we can run, and those of them that are inlined.

    Views and small constants are inlined: they belong to no run, and each run that reads one makes it again.
    So they are never copied between runs, and PyTorch sees the aliasing that it expects.
    """
    supported, inlined, constants = set[fx.Node](), set[fx.Node](), set[fx.Node]()
    failures = dict[str, str]()  # by signature, as a model's layers repeat
    uses_gpu = any(meta_of(node).device.type == "cuda" for node in graph.nodes if has_meta(node))

    def failure(node: fx.Node) -> str:
        if (signature := _signature(node)) not in failures:
            failures[signature] = _translation_failure(node, settings)
        return failures[signature]

    for node in graph.nodes:
        if node.op != "call_function" or node.target in _NO_FALLBACKS or does_no_work(node):
            continue
        would_pin = uses_gpu and is_sized_on_cpu(node)
        if would_pin and name_of(node) == "scalar_tensor":  # it only wraps a number, which a kernel takes by value
            continue
        reason = refusal(node, constants) or (_WOULD_PIN if would_pin else "")
        if reason := reason or ("" if is_view(node) else failure(node)):
            reasons[str(node.target)] = reason
            continue
        nodes = [node, *results_of(node)]
        is_constant = constants.issuperset(node.all_input_nodes) and not _computes_much(node)
        supported.update(nodes)
        inlined.update(nodes if is_constant or is_view(node) else ())
        constants.update(nodes if is_constant else ())
    return supported, inlined


def _computes_much(node: fx.Node) -> bool:
    """Whether it gives too many elements to fold. A factory or a view is cheap to make again at any size."""
    sizes = [meta_of(result).size for result in results_of(node) if node.all_input_nodes and not is_view(node)]
    return any(is_fixed(size) and size > MAX_FOLDED for size in sizes)


def _signature(node: fx.Node) -> str:
    """All that the translation of one operator alone can see. It is text, in which 1, 1.0 and True differ."""
    inputs = node.all_input_nodes
    arguments = fx.map_arg((node.args, node.kwargs), lambda each: (inputs.index(each), meta_of(each)))
    results = [(each.args[1:] if each is not node else (), meta_of(each)) for each in results_of(node)]
    return repr((node.target, arguments, results))


def _translation_failure(node: fx.Node, settings: Settings) -> str:
    """Translates one operator alone, so that a failure costs only that operator."""
    try:
        results = results_of(node)
        run, outputs = list(dict.fromkeys([node, *results])), [] if is_mutation(node) else results
        Translation(run, outputs, (), settings).graph.declaration.validated()
    except Exception as error:
        return reason_of(error)
    return ""
