"""Fusion: which expressions are stored, which share a stage, and in what order the stages run.

A *root* is an expression that some stage must produce. All other elementwise expressions are computed inside
the stages that read them. Roots of one size share a stage when they read each other or the same array, and a
kernel's stage takes in the roots that follow from its result: its epilogue. None of this changes a value.
"""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from minifw import tuning
from minifw.compiler.ir.expressions import (
    Constant,
    Data,
    Elementwise,
    Expr,
    Fallback,
    Head,
    Input,
    KernelCall,
    Looped,
    Place,
    Reduce,
    Transpose,
    View,
    in_serial_order,
    reachable,
)
from minifw.compiler.ir.kernel import Kernel
from minifw.compiler.ir.stage import Stage
from minifw.compiler.ir.walks import can_nest, cuts_of
from minifw.compiler.passes.recompute import cheap_terms
from minifw.tensor_types import UINT8


class _Tree(NamedTuple):
    """An expression with everything that is computed inside it."""

    leaves: set[View]
    cuts: set[int]
    terms: set[Expr]
    """A subexpression that it reads by several ways is computed once, and so it counts once."""


def _domain(expr: Expr) -> int:
    """The positions that its loop runs over."""
    return expr.args[0].size if isinstance(expr, Reduce) else expr.size


def _own_cuts(expr: Expr) -> set[int]:
    if isinstance(expr, Reduce):
        return expr.axes.cuts - {1, _domain(expr)}
    return cuts_of(expr.dims) if isinstance(expr, Place) else set()


def _scatters(expr: Expr) -> bool:
    """It writes elements that are not neighbours, which would keep all of a shared loop from using vectors."""
    return isinstance(expr, Place) and bool(expr.dims) and expr.dims[-1][1] != 1


def _share_an_order(reductions: Sequence[Reduce], cuts: set[int]) -> bool:
    orders = {(each.axes, each.kernel) for each in reductions}
    return len(orders) == 1 and reductions[0].allows(cuts)


def _fits_epilogue(kernel: Kernel, cuts: set[int], reductions: Sequence[Reduce]) -> bool:
    rows = kernel.rows
    if rows is None or rows.columns == 1 or not cuts <= {rows.columns, *rows.cuts}:
        return False
    return not reductions or reductions[0].kernel == kernel


class _Fusion:
    def __init__(self, outputs: Collection[Expr], given: Collection[Expr]) -> None:
        exprs = reachable(outputs, given.__contains__)
        self.stored: set[Expr] = {expr for expr in exprs if expr in given or isinstance(expr, (Input, Data))}
        exprs = [expr for expr in exprs if expr not in self.stored and not isinstance(expr, Constant)]

        self.users: dict[Expr, list[Expr]] = defaultdict(list)
        self.must_store = set(outputs)
        for expr in exprs:
            for arg in expr.args:
                self.users[arg.expr].append(expr)
                if not isinstance(expr, Looped) or not arg.is_whole:
                    self.must_store.add(arg.expr)

        self.trees: dict[Expr, _Tree] = {}
        for expr in exprs:
            self.trees[expr] = self._tree(expr)

        self.readers: dict[Expr, list[Expr]] = defaultdict(list)
        self.waits: dict[Expr, int] = {}
        """For each root that is in no stage yet, how many of the roots that it reads are in none either."""
        for root in [expr for expr in exprs if not self._is_inlined(expr)]:
            sources = {leaf.expr for leaf in self.trees[root].leaves}
            self.waits[root] = len(sources - self.stored)
            for source in sources:
                self.readers[source].append(root)
        self.ready: list[tuple[bool, int, Expr]] = []

    def _is_inlined(self, expr: Expr) -> bool:
        return isinstance(expr, Elementwise) and expr not in self.must_store and expr not in self.stored

    def _tree(self, expr: Expr) -> _Tree:
        """If no one loop could compute it, its arguments become roots."""
        leaves, cuts, terms = tree = _Tree(set(), _own_cuts(expr), {expr})
        for arg in expr.args:
            if self._is_inlined(arg.expr):
                inner = self.trees[arg.expr]
                leaves |= inner.leaves
                cuts |= inner.cuts
                terms |= inner.terms
            elif not isinstance(arg.expr, Constant):
                leaves.add(arg)
                cuts |= cuts_of(arg.dims)
        if len(terms) == 1:
            return tree
        keeps_order = not isinstance(expr, Reduce) or expr.allows(cuts)
        if len(terms) <= tuning.MAX_FUSED_TERMS and can_nest(cuts) and keeps_order:
            return tree
        self.must_store.update(arg.expr for arg in expr.args)
        return self._tree(expr)

    def _keeps_its_place(self, root: Expr) -> bool:
        """Kernels keep the net's order. Loops run as soon as they can, so that no epilogue waits for one.

        A large loop that only reads inputs frees no memory by running early, so it keeps its place too.
        """
        if isinstance(root, Fallback):
            return root.work >= tuning.SMALL_WORK
        if isinstance(root, (KernelCall, Transpose)):
            return True
        return root.size >= tuning.SMALL_WORK and all(isinstance(leaf.expr, Input) for leaf in self.trees[root].leaves)

    def _offer(self, root: Expr) -> None:
        heapq.heappush(self.ready, (self._keeps_its_place(root), root.serial, root))

    def stages(self) -> Iterator[Stage]:
        for root, waits in self.waits.items():
            if not waits:
                self._offer(root)
        while self.ready:
            *_, root = heapq.heappop(self.ready)
            if root in self.waits:
                yield self._stage_of(self._gather(root))

    def _gather(self, first: Expr) -> list[Expr]:
        """The roots that share a stage with the first: those that it makes ready, and those that read what it reads."""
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
            if isinstance(root, Looped):
                for source in in_serial_order(leaf.expr for leaf in self.trees[root].leaves if leaf.is_whole):
                    candidates += self.readers[source][: tuning.MAX_FUSED_ROOTS]
        return members

    def _fits(self, root: Expr, members: Sequence[Expr]) -> bool:
        first = members[0]
        if not isinstance(root, Looped) or _domain(root) != _domain(first) or len(members) >= tuning.MAX_FUSED_ROOTS:
            return False
        for leaf in self.trees[root].leaves:  # a member's result exists only at the position that the loop is at
            if leaf.expr in members and (not leaf.is_whole or isinstance(leaf.expr, Reduce)):
                return False
        looped = [member for member in (*members, root) if isinstance(member, Looped)]
        cuts = set[int]().union(*(self.trees[member].cuts for member in looped))
        reductions = [member for member in looped if isinstance(member, Reduce)]
        if any(map(_scatters, looped)) or (reductions and not _share_an_order(reductions, cuts)):
            return False
        if isinstance(first, KernelCall):
            return _fits_epilogue(first.kernel, cuts, reductions)
        return isinstance(first, Looped) and can_nest(cuts)

    def _bottlenecks(self, call: KernelCall) -> Iterator[Expr]:
        """Those that an epilogue could compute now, and through which alone the kernel's result is needed."""
        needed: dict[Expr, set[Expr]] = {call: set(self.users[call])}  # each with the users that are still to come
        while needed and self.must_store.isdisjoint(needed):
            [user, *_] = in_serial_order(set[Expr]().union(*needed.values()))
            leaves, cuts, _ = self.trees[user]
            is_ready = all(leaf.expr is call or leaf.expr in self.stored for leaf in leaves)
            if not (self._is_inlined(user) and is_ready and _fits_epilogue(call.kernel, cuts, [])):
                return
            needed = {expr: users - {user} for expr, users in needed.items() if users != {user}}
            if not needed:
                yield user
            needed[user] = set(self.users[user])

    def _end_of_chain(self, call: KernelCall) -> Expr:
        """What to store in place of a kernel's result, if that would only be read to compute one other array."""
        last: Expr = call
        for expr in self._bottlenecks(call):
            if expr.nbytes > last.nbytes:
                break
            last = expr
        self.must_store.add(last)
        return last

    def _stage_of(self, members: list[Expr]) -> Stage:
        first = members[0]
        head = first if isinstance(first, Head) else None
        if isinstance(head, KernelCall) and len(members) == 1:
            members = [head, self._end_of_chain(head)]
        looped = [member for member in members if member is not head]
        inside = reachable(looped, lambda expr: expr is head or expr in self.stored)
        computed = in_serial_order({*members, *inside} - self.stored)
        terms: dict[Expr, None] = {expr: None for expr in computed if not isinstance(expr, Constant)}
        stores = self._stores_among(terms)
        self.stored.update(stores)
        return Stage(head, _domain(first), terms, stores)

    def _is_cheap(self, term: Expr) -> bool:
        """Whether it quickly follows from one array, which may be bytes that would otherwise not be stored."""

        def is_after_bytes(expr: Expr) -> bool:
            return self._is_inlined(expr) and expr.dtype != UINT8

        if not self._is_inlined(term):
            return False
        ways = (cheap_terms(term, self._is_inlined), cheap_terms(term, is_after_bytes))
        return any(cheap and len(cheap.sources) <= 1 for cheap in ways)

    def _stores_among(self, terms: dict[Expr, None]) -> list[Expr]:
        """What later stages need, unless they can compute it again from one array."""
        stores: list[Expr] = []
        again: set[Expr] = set()
        for term in reversed(terms):
            later = any(user in again or not (user in terms or user in self.stored) for user in self.users[term])
            if later or term in self.must_store or isinstance(term, (Reduce, Place)):
                if self._is_cheap(term):
                    again.add(term)
                else:
                    stores.append(term)
        return stores[::-1]


def fuse(outputs: Collection[Expr], given: Collection[Expr] = ()) -> list[Stage]:
    """The stages that compute `outputs` from the inputs and from what is `given`, in order."""
    return list(_Fusion(outputs, given).stages())
