"""What each operator means. Importing this package registers the built-in operators.

The names exported here are all that an operator in a user's own file needs.
"""

import importlib
import pkgutil

from minifw.ops.context import Context
from minifw.ops.errors import OperatorError
from minifw.ops.gradient_maker import GradientMaker, GradientSlice
from minifw.ops.schema import Backward, Operator
from minifw.ops.shape_rules import float_type
from minifw.refusals import Refusal, require
from minifw.tensor_types import Array, TensorType

__all__ = [
    "Array",
    "Backward",
    "Context",
    "GradientMaker",
    "GradientSlice",
    "Operator",
    "OperatorError",
    "Refusal",
    "TensorType",
    "float_type",
    "require",
]

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
