"""Fusion: which expressions are stored, which share a loop, and in what order the loops run.

A *root* is an expression that some loop must produce. All other elementwise expressions are computed inside
the loops that read them. Roots of one size share a loop when they read each other or the same array, and a
kernel's loop takes in the roots that follow from its result: its epilogue. None of this changes a value.
"""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from minifw.planner import expressions as ex
from minifw.planner.expressions import Expr, View
from minifw.planner.groups import Group, cheap_terms
from minifw.planner.recompute import recompute

MAX_TERMS = 96  # in one root, and four times as many in a loop. It bounds compile time and recursion
MAX_ROOTS = 10
SMALL_WORK = 20_000
_LOOPS = (ex.ELEMENTWISE, ex.REDUCE, ex.PLACE)


class _Tree(NamedTuple):
    """An expression with everything that is computed inside it."""

    leaves: frozenset[View]
    cuts: frozenset[int]
    terms: int


def _domain(expr: Expr) -> int:
    return expr.args[0].size if expr.kind == ex.REDUCE else expr.size


def _own_cuts(expr: Expr) -> set[int]:
    if expr.kind == ex.REDUCE:
        return {expr.detail.inner, expr.detail.inner * expr.detail.extent} - {1, _domain(expr)}
    return ex.cuts_of(expr.detail[0]) if expr.kind == ex.PLACE else set()


class _Scheduler:
    def __init__(self, outputs: Collection[Expr], given: Collection[Expr]) -> None:
        exprs = ex.reachable(outputs, given.__contains__)
        self.stored = {e for e in exprs if e in given or e.kind in (ex.INPUT, ex.DATA)}
        exprs = [e for e in exprs if e not in self.stored and e.kind != ex.CONSTANT]
        self.users: dict[Expr, list[Expr]] = defaultdict(list)
        self.must_store = set(outputs)
        for expr in exprs:
            for arg in expr.args:
                self.users[arg.expr].append(expr)
                if expr.kind not in _LOOPS or not arg.is_whole:
                    self.must_store.add(arg.expr)
        self.trees: dict[Expr, _Tree] = {}
        for expr in exprs:
            self.trees[expr] = self._tree(expr)
        self.roots = [e for e in exprs if not self._is_inlined(e)]
        self.readers: dict[Expr, list[Expr]] = defaultdict(list)
        self.waits: dict[Expr, int] = {}
        for root in self.roots:
            sources = {leaf.expr for leaf in self.trees[root].leaves}
            self.waits[root] = len(sources - self.stored)
            for source in sources:
                self.readers[source].append(root)
        self.ready: list[tuple[bool, int, Expr]] = []

    def _is_inlined(self, expr: Expr) -> bool:
        return expr.kind == ex.ELEMENTWISE and expr not in self.must_store and expr not in self.stored

    def _tree(self, expr: Expr) -> _Tree:
        leaves, cuts, terms = set[View](), _own_cuts(expr), 1
        for arg in dict.fromkeys(expr.args):
            if self._is_inlined(arg.expr):
                inner = self.trees[arg.expr]
                leaves |= inner.leaves
                cuts |= inner.cuts
                terms += inner.terms
            elif arg.expr.kind != ex.CONSTANT:
                leaves.add(arg)
                cuts |= ex.cuts_of(arg.dims)
        in_order = expr.kind != ex.REDUCE or expr.detail.allows(cuts)
        if (terms > MAX_TERMS or not ex.nest(cuts) or not in_order) and terms > 1:
            self.must_store.update(arg.expr for arg in expr.args)
            return self._tree(expr)
        return _Tree(frozenset(leaves), frozenset(cuts), terms)

    def _offer(self, root: Expr) -> None:
        """Kernels keep the net's order. Loops run as soon as they can, so that no epilogue waits for one.

        A large one that only reads inputs frees no memory by that, so it keeps its place too.
        """
        if root.kind == ex.CALL:
            heavy = root.node is not None and root.node.work >= SMALL_WORK
        else:
            early = root.size >= SMALL_WORK and all(leaf.expr.kind == ex.INPUT for leaf in self.trees[root].leaves)
            heavy = root.kind in (ex.KERNEL, ex.TRANSPOSE) or early
        heapq.heappush(self.ready, (heavy, root.serial, root))

    def groups(self) -> Iterator[Group]:
        for root in self.roots:
            if not self.waits[root]:
                self._offer(root)
        while self.ready:
            if (root := heapq.heappop(self.ready)[2]) in self.waits:
                yield self._finish(self._gather(root))

    def _gather(self, first: Expr) -> list[Expr]:
        members: list[Expr] = []
        candidates = [first]
        for root in candidates:
            if root not in self.waits or self.waits[root] or (members and not self._fits(root, members)):
                continue
            members.append(root)
            del self.waits[root]
            for reader in self.readers[root]:
                self.waits[reader] -= 1
                if not self.waits[reader]:
                    self._offer(reader)
                    candidates.append(reader)
            if root.kind in _LOOPS:
                for leaf in sorted(self.trees[root].leaves, key=lambda leaf: leaf.expr.serial):
                    candidates += self.readers[leaf.expr][:MAX_ROOTS] if leaf.is_whole else ()
        return members

    def _fits(self, root: Expr, members: Sequence[Expr]) -> bool:
        head, tree = members[0], self.trees[root]
        loops = [member for member in (*members, root) if member.kind in _LOOPS]
        if root.kind not in _LOOPS or _domain(root) != _domain(head) or len(members) >= MAX_ROOTS:
            return False
        for leaf in tree.leaves:  # a member's result exists only at the position that the loop is at
            if leaf.expr in members and (not leaf.is_whole or leaf.expr.kind == ex.REDUCE):
                return False
        cuts = set[int]().union(*(self.trees[member].cuts for member in loops))
        if any(m.kind == ex.PLACE and m.detail[0] and m.detail[0][-1][1] != 1 for m in loops):
            return False
        reductions = [member.detail for member in loops if member.kind == ex.REDUCE]
        if any(each[1:] != reductions[0][1:] or not each.allows(cuts) for each in reductions):
            return False
        if head.kind != ex.KERNEL:
            return head.kind in _LOOPS and ex.nest(cuts)
        columns = head.detail.columns
        if not columns or columns == 1 or not cuts <= {columns, getattr(head.detail, "image", columns)}:
            return False
        return not reductions or reductions[0].kernel == head.detail

    def _finish(self, members: list[Expr]) -> Group:
        head = None if members[0].kind in _LOOPS else members[0]
        inside = ex.reachable([m for m in members if m is not head], lambda e: e is head or e in self.stored)
        terms = sorted({*members, *inside} - self.stored, key=lambda e: e.serial)
        group = Group(head, _domain(members[0]), {e: None for e in terms if e.kind != ex.CONSTANT})
        again: set[Expr] = set()  # left for later loops to compute again
        for term in reversed(group.terms):
            later = any(user in again or not (user in group.terms or user in self.stored) for user in self.users[term])
            if term in self.must_store or term.kind in (ex.REDUCE, ex.PLACE) or later:
                cheap = self._is_inlined(term) and cheap_terms(term, self._is_inlined)
                if cheap and len(cheap[1]) <= 1:
                    again.add(term)
                else:
                    group.stores.insert(0, term)
        self.stored.update(group.stores)
        return group


def fuse(outputs: Collection[Expr], given: Collection[Expr] = ()) -> list[Group]:
    """The groups that compute `outputs` from the inputs and from what is `given`, in order."""
    return list(recompute(list(_Scheduler(outputs, given).groups()), outputs))
