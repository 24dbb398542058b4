"""For each operator, a function that adds it to a net, with whatever it needs around it."""

FAMILIES = {}


def adds(kinds):
    """Register `f(builder, kind)` for these operators. It returns a blob through which a gradient may enter."""

    def register(function):
        FAMILIES.update(dict.fromkeys(kinds.split(), function))
        return function

    return register
