"""Expressions as text, a line each, such as `%2: float32[64] = add(%0, %1[8:0, 8:1])`.

A view that is not the whole of its expression shows its walk, as `extent:stride` pairs and an offset.
"""

from collections.abc import Iterable
from typing import assert_never

from minifw.compiler.ir.expressions import (
    Assemble,
    Constant,
    Data,
    Elementwise,
    Expr,
    Fallback,
    Input,
    KernelCall,
    Place,
    Reduce,
    Result,
    Transpose,
    View,
    reachable,
)
from minifw.compiler.ir.kernel import Kernel
from minifw.compiler.ir.walks import Dims


class Names(dict[Expr, str]):
    """Numbers expressions in the order in which they are first shown."""

    def __missing__(self, expr: Expr) -> str:
        return self.setdefault(expr, f"%{len(self)}")


def _walk(dims: Dims, offset: int) -> str:
    pairs = ", ".join(f"{extent}:{stride}" for extent, stride in dims)
    return f"[{pairs} from {offset}]" if offset else f"[{pairs}]"


def _view(view: View, names: Names) -> str:
    if isinstance(view.expr, Constant):
        return str(view.expr.dtype.type(view.expr.number))
    return names[view.expr] + ("" if view.is_whole else _walk(view.dims, view.offset))


def _kernel(kernel: Kernel) -> str:
    summary = kernel.summary
    return f"{summary.algorithm} {summary.detail}".strip()


def _right_side(expr: Expr, args: str) -> str:
    match expr:
        case Input():
            return "weight" if expr.steady else "input"
        case Data():
            return "data"
        case Constant():
            return str(expr.number)
        case Elementwise():
            return f"{expr.operation}({args})"
        case Reduce():
            order = f" in the order of {_kernel(expr.kernel)}" if expr.kernel else ""
            return f"reduce({args}) by {expr.combiner} over the middle of {tuple(expr.axes)}{order}"
        case Transpose():
            return f"transpose({args})"
        case Place():
            return f"place({args}) at {_walk(expr.dims, expr.offset)}"
        case Assemble():
            return f"assemble({args})"
        case KernelCall():
            return f"kernel({args}) {_kernel(expr.kernel)}"
        case Fallback():
            return f"fallback({args}) {expr.reason}".strip()
        case Result():
            return f"result {expr.index} of {args}"
        case _:
            assert_never(expr)


def line_of(expr: Expr, names: Names) -> str:
    args = ", ".join(_view(arg, names) for arg in expr.args)
    return f"{names[expr]}: {expr.dtype}[{expr.size}] = {_right_side(expr, args)}"


def listing(roots: Iterable[Expr]) -> str:
    """Some expressions and all that they read. Constants stand where they are used."""
    names = Names()
    return "\n".join(line_of(expr, names) for expr in reachable(roots) if not isinstance(expr, Constant))
