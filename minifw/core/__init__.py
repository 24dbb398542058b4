"""Building nets."""

from minifw.core.execution_steps import ExecutionStep, Plan, execution_step, to_execution_step
from minifw.core.gradients import GradientRegistry
from minifw.core.net import CreatePythonOperator, Net
from minifw.core.operators import CreateOperator, DataType, DeviceOption, IsGPUDeviceType, IsOperator
from minifw.core.reference import BlobReference, ScopedBlobReference, ScopedName
from minifw.core.scope import DeviceScope, NameScope
from minifw.ops.gradient_maker import GradientSlice

__all__ = [
    "BlobReference",
    "CreateOperator",
    "CreatePythonOperator",
    "DataType",
    "DeviceOption",
    "DeviceScope",
    "ExecutionStep",
    "GlobalInit",
    "GradientRegistry",
    "GradientSlice",
    "IsGPUDeviceType",
    "IsOperator",
    "NameScope",
    "Net",
    "Plan",
    "ScopedBlobReference",
    "ScopedName",
    "execution_step",
    "to_execution_step",
]


def GlobalInit(args: object = ()) -> bool:
    """Accept Caffe2's command-line flags. They tuned its logging and memory, and minifw needs none of them."""
    return True
