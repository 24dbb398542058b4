"""Sums of products in Einstein's notation, as transposes, sums and matrix products."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import accumulate, chain
from math import prod
from typing import NamedTuple

from minifw.ops.context import Context
from minifw.ops.gradient_maker import GradientMaker
from minifw.ops.math.moments import sum_over
from minifw.ops.math.reductions import positions
from minifw.ops.schema import Backward, Operator
from minifw.ops.shape_rules import FLOATS, NUMBERS, common_type, same_type
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.refusals import require
from minifw.tensor_types import Array, ArrayModule, Shape, TensorType

Labels = tuple[str, ...]
"""A name for each axis: a letter, or for an axis of the ellipsis its place from the end, such as "-1"."""

_TERM = re.compile(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*")


class _Factor(NamedTuple):
    """An array without axes of size 1, which so broadcast against any other, and with no label twice."""

    x: Array
    labels: Labels

    @classmethod
    def of(cls, xp: ArrayModule, x: Array, labels: Labels) -> "_Factor":
        labels = _long_labels(x, labels)
        x = x.reshape([size for size in x.shape if size != 1])
        while repeated := [label for label in labels if labels.count(label) > 1]:
            pair = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
            others = [axis for axis in range(x.ndim) if axis not in pair]
            size = x.shape[pair[0]]
            squares = x.transpose(*others, *pair).reshape(*(x.shape[axis] for axis in others), size * size)
            x = squares[..., :: size + 1]
            labels = (*(labels[axis] for axis in others), repeated[0])
        return cls(x, labels)

    def sizes(self, labels: Sequence[str]) -> Shape:
        return tuple(self.x.shape[self.labels.index(label)] if label in self.labels else 1 for label in labels)

    def arranged(self, labels: Sequence[str]) -> Array:
        """With an axis for each of the labels, which include its own."""
        order = [self.labels.index(label) for label in labels if label in self.labels]
        return self.x.transpose(order).reshape(self.sizes(labels))

    def grouped(self, *groups: Sequence[str]) -> Array:
        """With an axis for each group of labels."""
        return self.arranged(list(chain(*groups))).reshape([prod(self.sizes(group)) for group in groups])

    def keeping(self, needed: Collection[str]) -> "_Factor":
        """Summed along the other axes."""
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in needed)
        kept = tuple(label for label in self.labels if label in needed)
        return _Factor(sum_over(self.x, axes).astype(self.x.dtype), kept) if axes else self


def _long_labels(x: Array, labels: Labels) -> Labels:
    return tuple(label for label, size in zip(labels, x.shape, strict=True) if size != 1)


def _product(a: _Factor, b: _Factor, needed: Collection[str]) -> _Factor:
    a = a.keeping({*needed, *b.labels})
    b = b.keeping({*needed, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    labels = (*batch, *rows, *columns)
    if not (inner and (rows or columns)):  # there is nothing for a matrix product to reuse
        both = (*labels, *inner)
        return _Factor(a.arranged(both) * b.arranged(both), both).keeping(needed)
    outer = [batch] if batch else []
    y = a.grouped(*outer, rows, inner) @ b.grouped(*outer, inner, columns)
    return _Factor(y.reshape(a.sizes([*batch, *rows]) + b.sizes(columns)), labels)


def _needed_after(terms: Sequence[Labels], result: Labels) -> list[set[str]]:
    """For each term, the labels that the later ones or the result have."""
    later = accumulate(reversed(terms[1:]), set.union, initial=set(result))
    return list(later)[::-1]


def _contracted(xp: ArrayModule, xs: Sequence[Array], terms: Sequence[Labels], result: Labels) -> _Factor:
    """The factors are taken from left to right."""
    first, *others = (_Factor.of(xp, x, labels) for x, labels in zip(xs, terms, strict=True))
    needed = _needed_after(terms, result)
    total = first.keeping(needed[0])
    for factor, later in zip(others, needed[1:], strict=True):
        total = _product(total, factor, later)
    return total


def _labels(term: str, spare: int) -> Labels:
    """`spare` axes take the place of the ellipsis."""
    head, ellipsis, tail = term.partition("...")
    return (*head, *map(str, range(-spare, 0) if ellipsis else ()), *tail)


class _Equation(Operator):
    equation: str

    def read_equation(self, count: int) -> None:
        left, arrow, result = self.equation.replace(" ", "").partition("->")
        self.terms = left.split(",")
        is_valid = all(_TERM.fullmatch(term) for term in (*self.terms, result))
        require(is_valid, f"each term must be letters with at most one '...'; got the equation {self.equation!r:.200}")
        require(len(self.terms) == count, f"the equation has {len(self.terms)} terms, but there are {count} factors")
        uses = Counter(filter(str.isalpha, left))
        self.result = result if arrow else "..." + "".join(sorted(letter for letter in uses if uses[letter] == 1))
        for letter in filter(str.isalpha, self.result):
            is_right = letter in uses and self.result.count(letter) == 1
            require(
                is_right, f"the result's {letter!r} must occur once there, and in a term; got {self.equation!r:.200}"
            )

    def labels(self, xs: Sequence[TensorType | Array]) -> tuple[list[Labels], Labels]:
        """Those of each factor, and of the result."""
        spares = [x.ndim - len(term.replace("...", "")) for term, x in zip(self.terms, xs, strict=True)]
        for term, x, spare in zip(self.terms, xs, spares, strict=True):
            require(
                spare == 0 or (spare > 0 and "..." in term), f"the term {term!r:.80} does not fit the shape {x.shape}"
            )
        return list(map(_labels, self.terms, spares)), _labels(self.result, max(spares))

    def sizes(self, xs: Sequence[TensorType]) -> dict[str, int]:
        """Of each label. A size of 1 broadcasts, but not along a diagonal."""
        sizes: dict[str, int] = {}
        for x, labels in zip(xs, self.labels(xs)[0], strict=True):
            own = dict(zip(labels, x.shape, strict=True))
            require(tuple(map(own.get, labels)) == x.shape, f"a diagonal needs equal sizes; got the shape {x.shape}")
            for label, size in own.items():
                known = sizes.get(label, 1)
                name = repr(label) if label.isalpha() else "'...'"
                require(size == known or 1 in (size, known), f"{name} stands for both {known} and {size} elements")
                sizes[label] = size if known == 1 else known
        return sizes

    def result_type(self, kinds: str, xs: Sequence[TensorType]) -> TensorType:
        sizes = self.sizes(xs)
        return TensorType(tuple(sizes[label] for label in self.labels(xs)[1]), common_type(kinds, *xs))

    def multiply_adds(self, xs: Sequence[TensorType]) -> int:
        sizes = self.sizes(xs)
        terms, result = self.labels(xs)
        count = 0
        held: set[str] = set()
        for labels, needed in zip(terms, _needed_after(terms, result), strict=True):
            count += prod(sizes[label] for label in held.union(labels))
            held = held.union(labels) & needed
        return count


class Einsum(_Equation, inputs="X+", outputs="Y"):
    """The product of the inputs, summed along the axes that the result of `equation` lacks, as in NumPy's einsum.

    The factors are multiplied from left to right.
    """

    def check(self) -> None:
        self.read_equation(self.n_inputs)

    def infer(self, *xs: TensorType) -> list[TensorType]:
        return [self.result_type(NUMBERS, xs)]

    def forward(self, ctx: Context, *xs: Array) -> list[Array]:
        terms, result = self.labels(xs)
        return [_contracted(ctx.xp, xs, terms, result).arranged(result)]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("EinsumGradient", [g.dy(), *g.inputs], [g.dx(i) for i in range(self.n_inputs)])]

    def work(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        return 2 * self.multiply_adds(inputs)


class EinsumGradient(Backward, _Equation, inputs="dY X+", outputs="dX+"):
    """Each dX = the Einsum of dY and the other factors. Off a diagonal that was taken, it is 0."""

    def check(self) -> None:
        self.read_equation(self.n_inputs - 1)

    def infer(self, dy: TensorType, *xs: TensorType) -> list[TensorType]:
        same_type(FLOATS, dy, self.result_type(FLOATS, xs))
        return list(xs)

    def forward(self, ctx: Context, dy: Array, *xs: Array) -> list[Array]:
        terms, result = self.labels(xs)
        gradients = []
        for i, x in enumerate(xs):
            labels = _long_labels(x, terms[i])
            dx = _contracted(ctx.xp, [dy, *xs[:i], *xs[i + 1 :]], [result, *terms[:i], *terms[i + 1 :]], labels)
            gradients.append(_spread(ctx.xp, dx, labels, [size for size in x.shape if size != 1]).reshape(x.shape))
        return gradients

    def work(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        return 2 * self.multiply_adds(inputs[1:]) * self.n_outputs


def _spread(xp: ArrayModule, factor: _Factor, labels: Labels, shape: Sequence[int]) -> Array:
    """Repeated along the labels that it lacks, and laid on the diagonal of those that occur twice."""
    firsts = [labels.index(label) for label in labels]
    distinct = [label if firsts[axis] == axis else "" for axis, label in enumerate(labels)]
    x = xp.broadcast_to(factor.arranged(distinct), shape)
    for axis, first in enumerate(firsts):
        if first != axis:
            x = xp.where(positions(xp, x, (first,)) == positions(xp, x, (axis,)), x, 0)
    return x
