"""A program's results and gradients, in plain NumPy.

Every statement is analytic, so f(x + ih) = f(x) + ih f'(x) for a tiny h, to the last bit. Each array has a leading
axis with a row for each element of the inputs, in which that element is moved by ih.
"""

import numpy as np

from helpers.programs.statements import VARIABLES, Assign, If, Recurrence, Repeat, Scope

STEP = 1e-30
ROUNDINGS = 256
"""That a result may gather, each of the largest number on the way. A program runs some dozens of statements."""
LARGEST = 100
"""A program that goes beyond it squares its numbers again and again, and with them their errors."""


class Undecided(Exception):
    """Rounding could choose the way that the program takes."""


class Evaluation:
    def __init__(self, program, floats):
        self._floats = floats
        self._epsilon = np.finfo(floats["bias"].dtype).eps
        self._largest = 1.0
        self._ends = np.cumsum([x.size for x in floats.values()])
        moves = np.split(np.eye(self._ends[-1]) * STEP * 1j, self._ends[:-1], axis=1)
        self._inputs = {
            name: x + move.reshape(-1, *x.shape) for (name, x), move in zip(floats.items(), moves, strict=True)
        }
        self._last = self._block(program, {name: self._inputs[f"{name}_in"] for name in VARIABLES}, None)
        self.results = {name: y[0].real for name, y in self._last.items()}

    @property
    def allowance(self):
        return ROUNDINGS * self._epsilon * self._largest

    def gradients(self, seeds):
        """Of each input, from those of some variables."""
        slopes = sum((self._last[name].imag / STEP * dy).sum((1, 2, 3)) for name, dy in seeds.items())
        parts = zip(self._floats.items(), np.split(slopes, self._ends[:-1]), strict=True)
        return {name: dx.reshape(x.shape) for (name, x), dx in parts}

    def _noted(self, x):
        self._largest = max(self._largest, abs(x.real).max(), abs(x.imag).max() / STEP)
        if self._largest > LARGEST:
            raise Undecided
        return x

    def _apply(self, kind, x, y=None):
        match kind:
            case "FC":
                return np.einsum("ptbk,pnk->ptbn", x, self._inputs["weight"]) + self._inputs["bias"][:, None, None]
            case "Sigmoid":
                return 1 / (1 + np.exp(-x))
            case "Add" | "Sub" | "Mul":
                return {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}[kind](x, y)
        return {"Tanh": np.tanh, "Negative": np.negative, "Copy": np.array}[kind](x)

    def _holds(self, condition, values, number):
        if condition is None or condition.kind != "negative":
            return condition is None or {"yes": True, "no": False, "first": number == 0}[condition.kind]
        x = values[condition.variable][0].real
        if abs(x.sum()) <= x.size * self.allowance:
            raise Undecided
        return x.sum() < 0

    def _repeat(self, loop, values, outer_number):
        rows = []
        goes_on = self._holds(loop.entry, values, outer_number)
        while goes_on and len(rows) < loop.count:
            values = self._block(loop.body, values, len(rows))
            goes_on = self._holds(loop.again, values, len(rows))
            rows.append(values.get(loop.summed))
        return values | ({loop.summed: self._noted(sum(rows))} if loop.summed else {})

    def _recur(self, recurrence, values):
        state, row, sequence, step = recurrence
        states = [values[state]]
        for name in sequence:
            states.append(np.tanh(self._block(step, values | {state: states[-1], row: values[name]}, None)[state]))
        return values | {state: states[-1], row: self._noted(sum(states[1:]))}

    def _block(self, statements, values, number):
        """`number` is that of the innermost loop's round."""
        for statement in statements:
            match statement:
                case Assign(target, kind, sources):
                    values = values | {target: self._noted(self._apply(kind, *map(values.get, sources)))}
                case If(condition, then, otherwise):
                    values = self._block(then if self._holds(condition, values, number) else otherwise, values, number)
                case Repeat():
                    values = self._repeat(statement, values, number)
                case Scope(local, body):
                    values = self._block(body, values, number) | {local: values[local]}
                case Recurrence():
                    values = self._recur(statement, values)
        return values
