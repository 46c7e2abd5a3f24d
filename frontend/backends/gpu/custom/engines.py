"""Runs a user's own kernel."""

from math import prod

from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.kernel import Kernel
from frontend.errors import GraphNotSupportedError
from frontend.ir.group import Group
from frontend.ops.custom import Custom
from frontend.planner.candidate import Candidate
from frontend.planner.engines import Engine, register


def candidates(group: Group, target: Target) -> list[Candidate]:
    node = group.anchor
    assert node and isinstance(op := node.op, Custom)
    if op.shared_bytes > target.shared_bytes:
        raise GraphNotSupportedError(
            f"custom_kernel {node.name!r} asks for {op.shared_bytes:,} bytes of shared memory, "
            f"but {target.name} has {target.shared_bytes:,}"
        )
    tensors, name = (*node.inputs, *node.outputs), f"launch_{op.entry}"
    source = f"""#include "custom.cuh"
#line 1 "{op.entry}.cu"
{op.source.removeprefix(chr(0xFEFF))}
#line 1 "the call of {op.entry} with {len(node.inputs)} input(s) and {len(node.outputs)} output(s)"
// {op.shared_bytes} bytes of dynamic shared memory
extern "C" __attribute__((global, launch_bounds({prod(op.block)})))
void {name}(frontend::Params<{len(tensors)}> params) {{
  frontend::await_previous_kernel();
  ::{op.entry}({", ".join(f"params.tensors[{number}]" for number in range(len(tensors)))});
}}
"""
    kernel = Kernel(name, source, op.grid, op.block, op.shared_bytes, tensors, node.outputs, node.inputs)
    return [Candidate(("custom",), None, target.launch_microseconds, lambda _: [kernel])]


register(Engine("custom", lambda group: group.is_anchored_by(Custom), candidates))
