"""What our statement of a row and cuDNN's share: a graph for each pass, run on arrays of the caller's."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

from torch import Tensor

from benchmarks.attention_options.problem import Arrays, Call, Problem, Statement


class Plan(NamedTuple):
    label: str
    tensors: dict[str, Any]  # the graph's tensor for each array that it reads or writes
    execute: Callable[[dict[Any, Tensor]], object]


def statements(problem: Problem, build: Callable[[str, Arrays], list[Plan]], count: int) -> list[Statement]:
    """One for each of the first plans. `build` takes a pass and examples of its arrays."""

    @cache
    def plans(way: str) -> list[Plan]:
        return build(way, problem.arrays | problem.outputs("forward") | problem.outputs(way))

    def statement(rank: int, arrays: Arrays) -> Iterator[tuple[str, Call]]:
        for way in problem.row.passes:
            plan, outputs = plans(way)[: rank + 1][-1], problem.outputs(way)
            arrays = arrays | outputs
            pack = {tensor: problem.bound(name, arrays[name]) for name, tensor in plan.tensors.items()}
            yield plan.label, partial(_run, plan, pack, [x for name, x in outputs.items() if name != "stats"])

    return [partial(statement, rank) for rank in range(count)]


def _run(plan: Plan, pack: dict[Any, Tensor], results: list[Tensor]) -> list[Tensor]:
    plan.execute(pack)
    return results
