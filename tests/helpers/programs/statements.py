"""A program is a list of statements on a few variables, which all have one shape."""

from typing import NamedTuple

import numpy as np

VARIABLES = ("a", "b", "c")
SHAPE = (1, 2, 3)
ARITIES = {"Add": 2, "Sub": 2, "Mul": 2, "Tanh": 1, "Sigmoid": 1, "Negative": 1, "Copy": 1, "FC": 1}
COUNTS = (0, 1, 2, 3)


class Assign(NamedTuple):
    target: str
    kind: str
    sources: list


class Condition(NamedTuple):
    kind: str
    """The input "yes" or "no"; "first", in the first round of the innermost loop; or "negative", of a sum."""
    variable: str


class If(NamedTuple):
    condition: Condition
    then: list
    otherwise: list


class Repeat(NamedTuple):
    """At most `count` rounds, of which the first needs `entry` and each further one `again`."""

    count: int
    entry: Condition | None
    again: Condition | None
    body: list
    summed: str | None
    """A variable that afterwards holds the sum of its values at the end of each round."""


class Scope(NamedTuple):
    """The variable `local` is afterwards what it was before."""

    local: str
    body: list


class Recurrence(NamedTuple):
    """A step sees one of the `sequence` as `row`, and passes on only `state`. `row` ends as the sum of the states."""

    state: str
    row: str
    sequence: list
    step: list


def _assignment(rng):
    kind = rng.choice(list(ARITIES))
    return Assign(rng.choice(VARIABLES), kind, rng.choices(VARIABLES, k=ARITIES[kind]))


def _condition(rng, in_loop):
    return Condition(rng.choice(["yes", "yes", "no", "negative", "negative", *["first"] * 2 * in_loop]), *_some(rng, 1))


def _some(rng, count):
    return rng.sample(VARIABLES, count)


def _recurrence(rng, depth):
    step = [_assignment(rng) for _ in range(rng.randint(1, 3))]
    if depth and rng.random() < 0.3:
        step.insert(rng.randint(0, len(step)), _recurrence(rng, depth - 1))
    return Recurrence(*_some(rng, 2), rng.choices(VARIABLES, k=rng.randint(1, 3)), step)


def _repeat(rng, depth, in_loop):
    count = rng.choice(COUNTS + COUNTS[2:])
    entry = _condition(rng, in_loop) if rng.random() < 0.3 else None
    again = _condition(rng, True) if rng.random() < 0.4 else None
    summed = rng.choice(VARIABLES) if count and not entry and rng.random() < 0.4 else None
    return Repeat(count, entry, again, _block(rng, depth, True), summed)


def _statement(rng, depth, in_loop):
    [kind] = rng.choices([If, Repeat, Scope, Recurrence], [3, 3, 1, 1])
    if kind is If:
        otherwise = _block(rng, depth, in_loop) if rng.random() < 0.6 else []
        return If(_condition(rng, in_loop), _block(rng, depth, in_loop), otherwise)
    if kind is Scope:
        return Scope(*_some(rng, 1), _block(rng, depth, in_loop))
    return _repeat(rng, depth, in_loop) if kind is Repeat else _recurrence(rng, depth)


def _block(rng, depth, in_loop):
    def any_statement():
        return _statement(rng, depth - 1, in_loop) if depth and rng.random() < 0.45 else _assignment(rng)

    return [any_statement() for _ in range(rng.choice([0, 1, 1, 2, 2, 2, 3]))]


def random_program(rng, recurs=True):
    program = [*_block(rng, 1, False), _statement(rng, rng.choice([0, 1, 1, 2]), False), *_block(rng, 0, False)]
    return program if recurs or Recurrence.__name__ not in repr(program) else random_program(rng, recurs)


def random_floats(rng, dtype):
    """The inputs that have a gradient: each variable's first value, and the weights of every FC."""
    generator = np.random.default_rng(rng.getrandbits(32))
    shapes = {f"{name}_in": SHAPE for name in VARIABLES} | {"weight": SHAPE[-1:] * 2, "bias": SHAPE[-1:]}
    return {name: generator.uniform(-1, 1, shape).astype(dtype) for name, shape in shapes.items()}


def constants(dtype):
    counts = {f"count{n}": np.array(n, "i8") for n in COUNTS}
    return counts | {"yes": np.array(True), "no": np.array(False), "zero": np.zeros((), dtype)}


def written(statements):
    """The variables that may change."""
    found = set()
    for statement in statements:
        match statement:
            case Assign(target, _, _):
                found.add(target)
            case If(_, then, otherwise):
                found.update(written(then + otherwise))
            case Repeat(_, _, _, body, summed):
                found.update(written(body), [summed] if summed else [])
            case Scope(local, body):
                found.update({*written(body)} - {local})
            case Recurrence(state, row, _, _):
                found.update([state, row])
    return sorted(found)
