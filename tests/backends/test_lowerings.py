"""Every primitive has a kernel on each back end, but for those named here."""

import importlib
import pkgutil

from minifw.backends.registry import backend_for
from minifw.compiler.trace import primitives
from minifw.compiler.trace.primitives.primitive import Primitive
from minifw.proto.devices import device_of

WITHOUT_A_KERNEL = {
    "cpu": {"reduce_bags", "find_distinct", "suppress"},
    "cuda": {
        "reduce_bags",
        "find_distinct",
        "add_at",
        "recur",
        "put",
        "top_positions",
        "pool_regions",
        "pool_regions_gradient",
        "suppress",
        "largest_in_bins",
    },
}


def test_the_table_of_lowerings_is_whole(device):
    modules = [
        importlib.import_module(each.name)
        for each in pkgutil.iter_modules(primitives.__path__, f"{primitives.__name__}.")
    ]
    defined = {x for module in modules for x in vars(module).values() if isinstance(x, Primitive)}
    where = device_of(device)
    lacking = defined - backend_for(where).lowering().rules.keys()
    assert len(defined) > 10 and {primitive.name for primitive in lacking} == WITHOUT_A_KERNEL[where.kind]
