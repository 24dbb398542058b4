"""The kit for testing operators. `hypothesis_test_util` and `serialized_test_util` need the `test` extra."""

from minifw.testing.device_checker import DeviceChecker
from minifw.testing.gradient_checker import GradientChecker, NetGradientChecker

__all__ = ["DeviceChecker", "GradientChecker", "NetGradientChecker"]
