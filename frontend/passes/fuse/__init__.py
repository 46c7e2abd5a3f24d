"""Cuts the graph into groups, each of which becomes one kernel if it can.

`drafts.py` gives a draft to each value that may be worth storing, and recomputes the others where they are read.
`merging.py` then merges drafts, first those that save the most memory traffic, as far as `rules.py` allows.
Both see through reshapes and transposes, by `views.py`. Last, `expansions.py`, `feeders.py`, `followers.py` and
`partners.py` join to a group the other groups that its kernel may also run.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from frontend.ir import Node, Role, Value, leading_to
from frontend.ir.group import Group
from frontend.ops.contraction import Contraction
from frontend.ops.lookup import Lookup
from frontend.ops.resample.primitive import Pool

from .drafts import Draft, first_drafts
from .expansions import attach_expansions, split_pairs
from .feeders import attach_feeders
from .followers import attach_followers
from .merging import merged
from .partners import attach_partners
from .products import thin_products
from .views import Views


def fuse(nodes: Sequence[Node]) -> list[Group]:
    views = Views(nodes := split_pairs(nodes))
    groups = attach_expansions(_groups(merged(first_drafts(nodes, views), views), views))
    products = thin_products([group for group in groups if not group.expansion])
    groups = _attach_prologues(attach_feeders(groups, products))
    return attach_partners(attach_followers(groups, products), products)


def _groups(drafts: Sequence[Draft], views: Views) -> list[Group]:
    """Each group stores those of its results that are outputs, or that a later group reads."""
    groups, read = list[Group](), set[Value]()
    for draft in reversed(drafts):
        own = {views.region(value): value for node in draft.nodes for value in node.outputs}
        results = (value for region, value in own.items() if region in draft.results)
        if stores := tuple(value for value in results if value.role is Role.OUTPUT or value.storage in read):
            group = Group(draft.anchor, leading_to(draft.epilogue, stores), stores)
            read.update(value.storage for value in (*group.loads, *(group.anchor.inputs if group.anchor else ())))
            groups.append(group)
    return groups[::-1]


def _attach_prologues(groups: list[Group]) -> list[Group]:
    readers = Counter(value.storage for group in groups for node in group.nodes for value in node.inputs)
    prologues = {
        group.stores[0]: group
        for group in groups
        if not (group.anchor or group.reductions)
        and [(value.role, value.base, readers[value]) for value in group.stores] == [(Role.VIRTUAL, None, 1)]
    }
    groups = [replace(g, prologue=prologues[g.nodes[0].inputs[0]]) if _takes(g, prologues) else g for g in groups]
    attached = {group.prologue for group in groups}
    return [group for group in groups if group not in attached]


def _takes(group: Group, prologues: dict[Value, Group]) -> bool:
    anchor = None if group.feeders or group.expansion else group.anchor
    return anchor is not None and isinstance(anchor.op, Contraction | Pool | Lookup) and anchor.inputs[0] in prologues
