"""Caffe2's test for AMD's GPUs, which minifw does not run on."""

from collections.abc import Iterable

from minifw.proto.caffe2_pb2 import HIP, DeviceOption


def run_in_hip(gc: DeviceOption, dc: Iterable[DeviceOption]) -> bool:
    return any(option.device_type == HIP for option in (gc, *dc))
