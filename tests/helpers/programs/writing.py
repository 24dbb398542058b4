"""What a program's two forms share: a list of operators or nodes, and the name under which each variable stands."""

from contextlib import contextmanager
from itertools import count

from helpers.programs.statements import Assign, If, Recurrence, Repeat, Scope

NUMBER = "number"
"""Among the names, that of the innermost loop's round."""


class Writer:
    """Each of its methods for a statement takes the names before it, and gives those that have changed."""

    def __init__(self, rng):
        self.rng = rng
        self.lines = []
        self._serials = count()

    def fresh(self):
        return f"t{next(self._serials)}"

    def fresh_names(self, keys):
        return {key: self.fresh() for key in keys}

    def chance(self, probability):
        return self.rng.random() < probability

    def add(self, kind, *inputs, **arguments):
        self.lines.append(self.line(kind, inputs, [y := self.fresh()], **arguments))
        return y

    @contextmanager
    def apart(self):
        outer, self.lines = self.lines, []
        yield self.lines
        self.lines = outer

    def truth(self, condition, names):
        match condition.kind if condition else "yes":
            case "first":
                return self.add("LT", names[NUMBER], "count1")
            case "negative":
                return self.add("LT", self.add("ReduceSum", names[condition.variable], keepdims=0), "zero")
            case constant:
                return constant

    def block(self, statements, names):
        methods = {Assign: self.assign, If: self.branch, Repeat: self.repeat, Scope: self.scope, Recurrence: self.recur}
        for statement in statements:
            names = names | methods[type(statement)](statement, names)
        return names
