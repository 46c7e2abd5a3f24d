"""Merges drafts greedily, in order of the memory traffic that each merge saves."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from heapq import heappop, heappush
from itertools import count
from math import prod
from operator import attrgetter

from frontend.ir import Node, Role, Value
from frontend.ir.sizes import typical

from .drafts import Draft, distinct
from .rules import has_random, is_one_kernel, loads_of
from .views import Region, Views

MAX_PARAMETER_ELEMENTS = 2**14
MAX_UNRELATED_ELEMENTS = 2**25  # larger drafts that share only a launch would hold each other's memory for no gain
MAX_HELD_BYTES = 2**27  # see _held_bytes
SIBLINGS = 3  # a draft is paired with so many earlier users of a tensor, which keeps the pairs linear in number
_time = attrgetter("time")


def merged(drafts: Sequence[Draft], views: Views) -> list[Draft]:
    """The drafts that remain, in an order in which they can run."""
    _link(drafts)
    return _Merger(drafts, views).run()


def _link(drafts: Sequence[Draft]) -> None:
    makers = {region: draft for draft in drafts for region in draft.results}
    users: dict[Hashable, list[Draft]] = defaultdict(list)
    for draft in drafts:
        draft.earlier = {makers[region] for region in (*draft.loads, *draft.awaited) if region in makers}
        for source in draft.earlier:
            source.later.add(draft)
        if draft.anchor:
            continue
        values = (*draft.loads.values(), *(value for node in draft.nodes for value in node.outputs))
        keys: set[Hashable] = {value.storage for value in values if value.dims == draft.domain}
        # Small work on inputs alone, such as that on a frozen batch norm's parameters, shares launches across layers.
        if not draft.earlier and typical(prod(draft.domain)) <= MAX_PARAMETER_ELEMENTS:
            keys.add(draft.domain)
        for key in keys:
            for sibling in users[key][-SIBLINGS:]:
                sibling.siblings.add(draft)
                draft.siblings.add(sibling)
            users[key].append(draft)


class _Merger:
    def __init__(self, drafts: Sequence[Draft], views: Views) -> None:
        self._views, self._drafts, self._clock = views, set(drafts), count(1)
        self._awaited = {region for draft in drafts for region in draft.awaited}
        self._loaders: dict[Region, set[Draft]] = defaultdict(set)
        self._offers: list[tuple[tuple[object, ...], Draft, Draft]] = []  # a heap
        for draft in drafts:
            for region in draft.loads:
                self._loaders[region].add(draft)
        for draft in drafts:
            for other in draft.later | {sibling for sibling in draft.siblings if sibling.time > draft.time}:
                self._offer(draft, other)

    def run(self) -> list[Draft]:
        while self._offers:
            _, first, second = heappop(self._offers)
            if first in self._drafts and second in self._drafts:
                self._try(*sorted((first, second), key=_time))
        return sorted(self._drafts, key=_time)

    def _offer(self, first: Draft, second: Draft) -> None:
        if (first.anchor and second.anchor) or first.results & second.awaited:
            return
        has_anchor, reduces = bool(first.anchor or second.anchor), bool(first.reduced or second.reduced)
        is_reader, saved = not first.results.isdisjoint(second.loads), self._saved_bytes(first, second)
        if has_anchor and not is_reader and (reduces or not saved):
            return
        if not (is_reader or saved) and typical(prod(second.domain)) > MAX_UNRELATED_ELEMENTS:
            return
        # The work on a reduction's results saves little, but stands between the reduction and what uses it.
        is_following = is_reader and second.domain in first.reduced
        holds_much = bool(first.awaited) and _held_bytes([first]) > MAX_HELD_BYTES and _is_delayed(first, second)
        # Of equal savings, pointwise work is cheapest in an epilogue, and a reduction anywhere else.
        rank = not is_following, -saved, has_anchor is reduces, holds_much, first.time, second.time, next(self._clock)
        heappush(self._offers, (rank, first, second))

    def _saved_bytes(self, first: Draft, second: Draft) -> int:
        if (first.anchor or second.anchor) and has_random((*first.nodes, *second.nodes)):
            return 0  # a memory-bound kernel hides the cost of random numbers, and an epilogue does not
        full, saved = second.full_loads, 0
        for region, value in second.loads.items():
            is_result = region in first.results
            if region in full and (is_result or region in first.loads):
                saved += region.nbytes * (1 + (is_result and self._is_private(region)))
            elif is_result and any(_reduces_columns(value, source) for source in full.values()):
                return 0  # columns seldom stay on chip, so they are read again after their reduction
        return saved

    def _is_private(self, region: Region) -> bool:
        """Whether a result need not be stored once its maker is merged with its one reader."""
        return region.storage.role is Role.VIRTUAL and region not in self._awaited and len(self._loaders[region]) == 1

    def _try(self, first: Draft, second: Draft) -> None:
        if (displaced := _displaced(first, second)) is None:
            return
        if displaced and _held_bytes(displaced) > MAX_HELD_BYTES + self._saved_bytes(first, second):
            return
        results = first.results | second.results
        for ours, theirs in self._aligned(first, second):
            anchors = 1 if second.anchor else 0
            nodes = distinct([*theirs[:anchors], *ours, *theirs[anchors:]])
            if not is_one_kernel(nodes) or {v for node in theirs for v in node.outputs}.intersection(loads_of(ours)):
                continue
            given = nodes[0].outputs if first.anchor or second.anchor else ()
            loads = {self._views.region(v): v for v in loads_of(nodes[bool(given) :]) if v not in given}
            if results.isdisjoint(loads):
                draft = Draft(nodes, results, loads, first.awaited | second.awaited, first.time)
                return self._replace(first, second, draft, displaced)

    def _aligned(self, first: Draft, second: Draft) -> Iterator[tuple[Sequence[Node], Sequence[Node]]]:
        """The nodes of both drafts, restated in each way that makes them index their largest common tensor alike."""
        known = first.loads | {self._views.region(value): value for node in first.nodes for value in node.outputs}
        if common := [region for region, value in second.full_loads.items() if known.get(region, value) is not value]:
            region = max(common, key=lambda region: (region in first.results, region.nbytes))
            ours, theirs = known[region], second.loads[region]
            if not second.anchor and (nodes := self._views.restated(second.nodes, theirs, ours)):
                yield first.nodes, nodes
            if not first.anchor and (nodes := self._views.restated(first.nodes, ours, theirs)):
                yield nodes, second.nodes
        yield first.nodes, second.nodes

    def _replace(self, first: Draft, second: Draft, draft: Draft, displaced: list[Draft]) -> None:
        pair = {first, second}
        if _is_delayed(first, second):
            draft.time, turn = second.time, -next(self._clock)  # those displaced come before any displaced earlier
            for number, each in enumerate(displaced):
                each.time = (*second.time, turn, number)
        for side, opposite in (("earlier", "later"), ("later", "earlier"), ("siblings", "siblings")):
            setattr(draft, side, (getattr(first, side) | getattr(second, side)) - pair)
            for other in getattr(draft, side):
                getattr(other, opposite).difference_update(pair)
                getattr(other, opposite).add(draft)
        for region in (*first.loads, *second.loads):
            self._loaders[region] -= pair
        for region in draft.loads:
            self._loaders[region].add(draft)
        self._drafts -= pair
        self._drafts.add(draft)
        for other in draft.earlier | draft.later | draft.siblings:
            self._offer(*sorted((draft, other), key=_time))


def _reduces_columns(result: Value, source: Value) -> bool:
    """Whether a broadcast result varies along its source's contiguous axis."""
    return any(kept > 1 and stride == 1 for kept, stride in zip(result.dims[::-1], source.strides[::-1], strict=False))


def _is_delayed(first: Draft, second: Draft) -> bool:
    """Whether their merger must run at the time of the second."""
    return any(source.time > first.time for source in second.earlier)


def _held_bytes(drafts: Sequence[Draft]) -> int:
    """The workspace that stays in use for as long as these drafts are delayed."""
    held = {region for draft in drafts for region in draft.awaited if region.storage.role is Role.VIRTUAL}
    return sum(region.nbytes for region in held)


def _displaced(first: Draft, second: Draft) -> list[Draft] | None:
    """The drafts between the two that must run after their merger; None if one of those must also run before it."""
    found, pending = set[Draft](), [first]
    while pending and _is_delayed(first, second):
        for draft in pending.pop().later:
            if draft.time < second.time and draft not in found:
                if draft in second.earlier:
                    return None
                found.add(draft)
                pending.append(draft)
    return sorted(found, key=_time)
