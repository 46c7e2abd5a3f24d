"""Draws a case from a seed."""

from tests.fuzz import (
    elementwise,
    experts,
    indexing,
    integers,
    language,
    moving,
    norms,
    products,
    quantization,
    vectors,
    written_attention,
)
from tests.fuzz.case import Case

ELEMENTS = 8192  # in a typical tensor


def across_a_view(case):
    """Work on both sides of a view, which the planner restates in one shape, or recomputes for a slice."""
    case.pick(elementwise.pointwise, products.matmul)(case)
    for _ in range(case.pick(1, 1, 2)):
        case.pick(moving.reshape, moving.transpose, moving.sliced)(case)
    case.pick(elementwise.pointwise, elementwise.pointwise, norms.reduction, norms.softmax)(case)


# Each adds a node, or a few. These need a kernel of their own, or begin one:
HEAVY = {
    products.matmul: 9,
    vectors.vector_products: 3,
    vectors.projections: 3,
    vectors.partners: 3,
    quantization.weights: 3,
    quantization.there_and_back: 2,
    quantization.scaled_product: 2,
    products.convolution: 14,
    products.attention: 4,
    written_attention.attention: 3,
    moving.pool: 5,
    moving.resize: 2,
    moving.gather: 3,
    moving.padded: 2,
    indexing.indexed: 6,
    indexing.cumsum: 2,
    indexing.ranking: 4,
    norms.reduction: 8,
    norms.softmax: 3,
    norms.norm: 10,
    norms.genstats: 1,
    norms.bn_finalize: 0.5,
    experts.grouped_matmul: 3,
    language.rope: 1.5,
    language.causal_conv1d: 2,
    language.cross_entropy: 1.5,
    language.linear_cross_entropy: 1,
    language.sample: 1,
    elementwise.rng: 1,
    elementwise.custom_kernel: 1,
    integers.chain: 5,
    across_a_view: 6,
}
# And these can join one:
LIGHT = {
    elementwise.pointwise: 24,
    indexing.stored_in_a_cache: 1,
    elementwise.gen_index: 1,
    norms.batchnorm_inference: 1,
    norms.reduction: 2,
    moving.reshape: 2,
    moving.transpose: 2,
    moving.sliced: 2,
    moving.broadcast: 1,
    moving.concatenate: 2,
}


def generate(seed, elements=ELEMENTS, length=1, runs_cuda=True, **naming):
    """`length` multiplies the number of nodes. Without `runs_cuda`, a plain node stands in for a custom kernel."""
    case = Case(seed, elements, runs_cuda, **naming)
    tables = [HEAVY] * case.pick(1, 1, 1, 1, 2) * length + [LIGHT] * case.pick(1, 2, 2, 3, 4) * length
    tables.sort(key=lambda table: case.rng.random() - 0.4 * (table is HEAVY))  # epilogues are commoner than prologues
    for table in tables:
        case.rng.choices(list(table), list(table.values()))[0](case)
    case.finish()
    return case
