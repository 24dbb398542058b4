"""Running Caffe2's scripts unchanged: `install()`, or `python -m minifw.compat script.py`."""

import argparse
import runpy
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from minifw.aliases import MODULES, add_aliases

_SUBPACKAGES = {
    "initializers": "modeling",
    "mobile_exporter": "predictor",
    "predictor_exporter": "predictor",
    "serialized_test_util": "serialized_test",
}
"""The modules that Caffe2 keeps a level below `caffe2.python`."""

ALIASES = {
    ".".join(filter(None, ["caffe2.python", _SUBPACKAGES.get(name), name])): target for name, target in MODULES.items()
}
ALIASES |= {f"caffe2.proto.{name}_pb2": f"minifw.proto.{name}_pb2" for name in ("caffe2", "caffe2_legacy", "metanet")}
ALIASES["caffe2.python.modeling.parameter_info"] = MODULES["initializers"]
_PACKAGES = {"caffe2", *(name.rpartition(".")[0] for name in ALIASES)}


class _Packages:
    """Supplies the empty packages that hold the aliases, and refuses the rest of Caffe2."""

    @staticmethod
    def find_spec(name: str, *_: Any) -> ModuleSpec | None:
        if name in _PACKAGES:
            return ModuleSpec(name, None, is_package=True)
        if name.startswith("caffe2."):
            package = name.rpartition(".")[0]
            present = sorted(
                known.split(".")[-1] for known in {*ALIASES, *_PACKAGES} if known.rpartition(".")[0] == package
            )
            # Without `name=`, or `from package import module` would replace the message with its own.
            raise ModuleNotFoundError(f"minifw has no equivalent of {name}. Of {package} it has: {', '.join(present)}")
        return None


def install() -> None:
    """Make `caffe2.python.*` and `caffe2.proto.*` import minifw's modules."""
    finders: list[Any] = sys.meta_path
    if _Packages not in finders:
        finders.insert(0, _Packages)
        add_aliases(ALIASES)


def main() -> None:
    parser = argparse.ArgumentParser("python -m minifw.compat", description="Run a Caffe2 script on minifw.")
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")
    options = parser.parse_args()
    if not options.script.is_file():
        parser.error(f"{options.script} is not a file")
    install()
    sys.argv[:] = [str(options.script), *options.arguments]
    sys.path[0] = str(options.script.resolve().parent)
    runpy.run_path(str(options.script), run_name="__main__")


if __name__ == "__main__":
    main()
