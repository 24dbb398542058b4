"""Shape rules on sizes that are not known.

A free size is a polynomial in unknowns that are at least 0. When a rule makes a comparison that could go either way, it
is run again with the other answer. Whatever the real sizes are, they take one of those paths. So what all the paths
that are not refused have in common holds for every input that the operator accepts.
"""

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from math import prod
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from minifw.ops.errors import OperatorError
from minifw.ops.schema import Operator
from minifw.ops.shape_rules import INTEGERS, MAX_RANK, require_rank
from minifw.refusals import Refusal, require
from minifw.tensor_types import DType, TensorType

MAX_PATHS = 300
MAX_QUESTIONS = 200
"""On one path. A loop over a free size would ask for ever."""
MAX_FACTORS = 32
"""In all the terms of a size. A longer one becomes a new unknown."""
MAX_SETTING = 4096
"""The most elements of a tensor that a shape rule may read."""

Unknown = str | int
"""A name that the user gave, or a serial number."""
Terms = Mapping[tuple[Unknown, ...], int]
"""The coefficient of each product of unknowns."""
Question = tuple[str, str]

_serial_numbers = itertools.count()


@dataclass
class _Path:
    """One run of a shape rule."""

    script: Sequence[bool]
    """The first answers to give. Later ones are True."""
    answers: dict[Question, bool] = field(default_factory=dict)
    zeros: list["FreeSize"] = field(default_factory=list)
    """What the answers have made 0."""
    is_sound: bool = True
    """False once the rule has been given a plain number in place of a free size."""
    types: Sequence[TensorType] = ()
    problem: Exception | None = None

    def ask(self, question: Question) -> bool:
        if question not in self.answers:
            if (asked := len(self.answers)) > MAX_QUESTIONS:
                raise OverflowError("the shape rule loops over a free size")
            self.answers[question] = self.script[asked] if asked < len(self.script) else True
        return self.answers[question]

    def has_equal(self, a: Any, b: Any) -> bool:
        if is_fixed([a, b]):
            return bool(a is b or a == b)
        if isinstance(difference := a - b, FreeSize):
            return self.answers.get(difference.zero_question(), False)
        return bool(difference == 0)


_path = ContextVar[_Path]("path")


def _terms(size: Any) -> Terms:
    return size.terms if isinstance(size, FreeSize) else {(): int(size)}


def _size(terms: Terms) -> Any:
    """An int, if no unknown is left."""
    kept = {unknowns: coefficient for unknowns, coefficient in terms.items() if coefficient}
    if not any(kept):
        return kept.get((), 0)
    return FreeSize(kept) if sum(map(len, kept)) <= MAX_FACTORS else any_integer()


def _sum(a: Any, b: Any) -> Any:
    terms = Counter(_terms(a))
    terms.update(_terms(b))
    return _size(terms)


def _product(a: Any, b: Any) -> Any:
    terms = Counter[tuple[Unknown, ...]]()
    for (left, m), (right, n) in itertools.product(_terms(a).items(), _terms(b).items()):
        terms[tuple(sorted(left + right, key=repr))] += m * n
    return _size(terms)


def exact_quotient(a: Any, b: Any) -> Any:
    """a / b if b is one term that divides every term of a, and otherwise None."""
    [(divisors, n), *others] = _terms(b).items()
    terms = {}
    for unknowns, m in _terms(a).items():
        if others or not n or m % n or Counter(divisors) - Counter(unknowns):
            return None
        terms[tuple((Counter(unknowns) - Counter(divisors)).elements())] = m // n
    return _size(terms)


def _quotient(a: Any, b: Any) -> Any:
    return any_integer() if (exact := exact_quotient(a, b)) is None else exact


def _remainder(a: Any, b: Any) -> Any:
    return any_integer() if exact_quotient(a, b) is None else 0


def _is_zero(size: Any) -> bool:
    if not isinstance(size, FreeSize):
        return bool(size == 0)
    if (size - 1).is_never_negative or (-size - 1).is_never_negative:
        return False
    path = _path.get()
    if is_zero := path.ask(size.zero_question()):
        path.zeros.append(size)
    return is_zero


def _is_at_least(a: Any, b: Any) -> bool:
    if not isinstance(excess := a - b, FreeSize):
        return bool(excess >= 0)
    if excess.is_never_negative or (-excess - 1).is_never_negative:
        return bool(excess.is_never_negative)
    return _path.get().ask((">= 0", excess.key))


def _operation(on_numbers: Callable[[Any, Any], Any], on_sizes: Any = None, reflected: bool = False) -> Any:
    """A method of `FreeSize`. Only arithmetic with integers stays symbolic."""

    def method(self: "FreeSize", other: Any) -> Any:
        own: Any
        if on_sizes and isinstance(other, FreeSize | Integral):
            function, own = on_sizes, self
        elif isinstance(other, FreeSize | Integral | float | np.floating):
            function, own = on_numbers, self.__index__()
        else:
            return NotImplemented
        return function(other, own) if reflected else function(own, other)

    return method


def _both_ways(on_numbers: Callable[[Any, Any], Any], on_sizes: Any = None) -> tuple[Any, Any]:
    return _operation(on_numbers, on_sizes), _operation(on_numbers, on_sizes, reflected=True)


class FreeSize:
    """An integer that is not known. Only a shape rule may compare it."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.key = repr(sorted(terms.items(), key=repr))
        """Equal for equal polynomials."""

    @property
    def name(self) -> str | None:
        """Of the user's size, if it is just that."""
        [(unknowns, coefficient), *others] = self.terms.items()
        is_plain = not others and coefficient == 1 and len(unknowns) == 1
        return unknowns[0] if is_plain and isinstance(unknowns[0], str) else None

    @property
    def is_never_negative(self) -> bool:
        return min(self.terms.values()) > 0

    def zero_question(self) -> Question:
        return "== 0", min(self.key, (-self).key)

    __add__, __radd__ = _both_ways(operator.add, _sum)
    __sub__, __rsub__ = _both_ways(operator.sub, lambda a, b: _sum(a, -b))
    __mul__, __rmul__ = _both_ways(operator.mul, _product)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv, _quotient)
    __mod__, __rmod__ = _both_ways(operator.mod, _remainder)
    __divmod__, __rdivmod__ = _both_ways(divmod, lambda a, b: (a // b, a % b))
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __ge__, __le__ = _both_ways(operator.ge, _is_at_least)
    __gt__, __lt__ = _both_ways(operator.gt, lambda a, b: not _is_at_least(b, a))
    __eq__ = _operation(operator.eq, lambda a, b: _is_zero(a - b))

    def __neg__(self) -> "FreeSize":
        return FreeSize({unknowns: -coefficient for unknowns, coefficient in self.terms.items()})

    def __abs__(self) -> "FreeSize":
        return self if self >= 0 else -self

    def __bool__(self) -> bool:
        return not _is_zero(self)

    def __index__(self) -> int:
        """NumPy and `range` need a plain number. With one, the rule can still tell its element types."""
        path = _path.get()
        path.is_sound = False
        return int(path.ask(("stands in as 1", self.key)))

    def __hash__(self) -> int:
        return hash(self.__index__())

    def __repr__(self) -> str:
        return self.name or "?"


def free_size(name: str | None = None) -> Any:
    return FreeSize({(name or next(_serial_numbers),): 1})


def any_integer() -> Any:
    return free_size() - free_size()


def is_fixed(numbers: Iterable[Any]) -> bool:
    return not any(isinstance(number, FreeSize) for number in numbers)


def vagueness(size: Any) -> tuple[bool, bool, int]:
    """For choosing between two spellings of one size. An older unknown may be shared with more tensors."""
    if not isinstance(size, FreeSize):
        return False, False, -1
    numbers = (unknown for unknowns in size.terms for unknown in unknowns if isinstance(unknown, int))
    return True, not size.name, max(numbers, default=-1)


def _paths(op: Operator, inputs: Sequence[TensorType]) -> Iterator[_Path]:
    """Every path, depth first."""
    script: list[bool] = []
    while True:
        token = _path.set(path := _Path(script))
        try:
            path.types = op.infer(*inputs)
            require(len(path.types) >= op.n_outputs, f"it gives {len(path.types)} outputs; {op.n_outputs} are named")
            for name, y in zip(op.definition.output, path.types, strict=False):
                require_rank(f"output {name!r}", y.shape)
        except Refusal as refusal:
            path.problem = refusal
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as problem:
            path.problem = problem
            path.is_sound = False
        finally:
            _path.reset(token)
        yield path
        script = [*path.answers.values()]
        while script and not script[-1]:
            script.pop()
        if not script:
            return
        script[-1] = False


def _in_common(paths: Sequence[_Path], rows: Sequence[Sequence[Any]], new: Callable[[], Any]) -> tuple[Any, ...]:
    """From a row of numbers for each path, those that all agree on, and new unknowns for the others."""
    common = []
    for column in zip(*rows, strict=True):
        agreed = (a for a in column if all(path.has_equal(a, b) for path, b in zip(paths, column, strict=True)))
        common.append(next(agreed, new()))
    return tuple(common)


class Outcome(NamedTuple):
    """What holds for an output at every size."""

    dtype: DType
    shape: tuple[Any, ...] | None = None
    """None for an unknown rank."""
    value: tuple[Any, ...] | None = None


def _outcome(paths: Sequence[_Path], index: int, has_sizes: bool, has_rank: bool) -> Outcome:
    types = [path.types[index] for path in paths]
    dtype = types[0].dtype
    if not has_rank or len({y.ndim for y in types}) > 1:
        return Outcome(dtype)
    if not has_sizes:
        return Outcome(dtype, tuple(free_size() for _ in types[0].shape))
    shape = _in_common(paths, [y.shape for y in types], free_size)
    values = [y.value for y in types if y.value is not None]
    has_value = len(values) == len(types) and is_fixed(shape)
    return Outcome(dtype, shape, _in_common(paths, values, any_integer) if has_value else None)


def _demanded(paths: Sequence[_Path], size: Any) -> Any:
    """The least vague of the sizes that every path needs it to equal."""
    choices = (other for zero in paths[0].zeros for other in (size - zero, size + zero))
    equal = [other for other in choices if all(path.has_equal(size, other) for path in paths)]
    return min([size, *equal], key=vagueness)


def _narrowed(paths: Sequence[_Path], x: Outcome) -> Outcome:
    return x if x.shape is None else x._replace(shape=tuple(_demanded(paths, size) for size in x.shape))


class Inference(NamedTuple):
    inputs: Sequence[Outcome]
    """With the sizes that the operator demands, such as a convolution's channels, fixed."""
    outputs: Sequence[Outcome] | None = None
    """None if the shape rule tells nothing."""


def _stand_in(x: Outcome, is_setting: bool, rank: int) -> TensorType:
    """An input for a shape rule. `rank` stands in for an unknown rank, or for a setting's unknown length."""
    if not is_setting:
        return TensorType(tuple(free_size() for _ in range(rank)) if x.shape is None else x.shape, x.dtype)
    shape = (rank,) if x.shape is None else tuple(rank if isinstance(n, FreeSize) else n for n in x.shape)
    if x.value is not None or prod(shape) > MAX_SETTING:
        return TensorType(shape, x.dtype, x.value)
    return TensorType(shape, x.dtype, tuple(any_integer() for _ in range(prod(shape))))


def infer_outcomes(op: Operator, inputs: Sequence[Outcome]) -> Inference:
    """What the shape rule tells. It refuses what no sizes would allow."""
    if op.traits.runs_alone:
        return Inference(inputs)
    is_setting = [port in op.traits.shape_inputs.split() for port in op.input_ports]
    open_settings = [x for x in itertools.compress(inputs, is_setting) if x.value is None or not is_fixed(x.value)]
    has_ranks = all(x.shape is not None for x in inputs) and all(is_fixed(x.shape or ()) for x in open_settings)
    is_exact = has_ranks and all(x.dtype.kind in INTEGERS for x in open_settings)
    for rank in range(1 if has_ranks else MAX_RANK // 2):
        given = [_stand_in(x, setting, rank) for x, setting in zip(inputs, is_setting, strict=True)]
        paths, is_complete = _explore(op, given)
        is_sound = is_exact and is_complete
        if accepted := [path for path in paths if not path.problem]:
            has_rank = is_sound or (has_ranks and not open_settings)
            outputs = [_outcome(accepted, index, is_sound, has_rank) for index in range(op.n_outputs)]
            if not is_sound:
                return Inference(inputs, outputs)
            return Inference([_narrowed(accepted, x) for x in inputs], [_narrowed(accepted, y) for y in outputs])
        if is_sound:
            furthest = max(paths, key=lambda path: len(path.answers))
            raise OperatorError.of(op.definition, furthest.problem, given)
    return Inference(inputs)


def _explore(op: Operator, inputs: Sequence[TensorType]) -> tuple[list[_Path], bool]:
    """Paths, and whether every real input takes one of them. Once that cannot be, one that is accepted is enough."""
    paths: list[_Path] = []
    is_complete = True
    is_accepted = False
    for path in _paths(op, inputs):
        paths.append(path)
        is_complete &= path.is_sound and len(paths) < MAX_PATHS
        is_accepted |= not path.problem
        if len(paths) == MAX_PATHS or (is_accepted and not is_complete):
            break
    return paths, is_complete
