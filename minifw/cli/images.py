"""PNG and JPEG files as a model's input."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import click
import numpy as np

from minifw.cli.inputs import Dims, shape_text
from minifw.proto.files import FormatError
from minifw.tensor_types import DType

MAX_SIDE = 16384
IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_SCALE = (1 / 58.395, 1 / 57.12, 1 / 57.375)
_MODES = {3: "RGB", 1: "L", 4: "RGBA"}
"""Pillow's, by the number of channels, with the likeliest first."""


def _numbers(text: str) -> tuple[float, ...]:
    fractions = (word.partition("/") for word in text.strip("()[] ").split(","))
    with suppress(ValueError, ZeroDivisionError):
        numbers = tuple(float(top) / float(bottom or 1) for top, _, bottom in fractions)
        if np.isfinite(numbers).all():
            return numbers
    raise ValueError(f"it takes numbers between commas, such as 0.5 or 1/255; got {text!r}")


def _size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,5})(?:[,x](\d{1,5}))?", text.replace(" ", ""))
    if not match or not all(0 < int(side) <= MAX_SIDE for side in match.groups(match[1])):
        raise ValueError(f"it takes one side, or a height and a width, from 1 to {MAX_SIDE}; got {text!r}")
    return int(match[1]), int(match[2] or match[1])


def image_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """The options that make an `ImageSettings`."""
    options = [
        click.option("--size", type=_size, metavar="H[,W]", help="Of an image.  [default: the model's, or its own]"),
        click.option("--mean", type=_numbers, metavar="R,G,B", help="Subtracted from pixels of 0 to 255."),
        click.option("--scale", type=_numbers, metavar="R,G,B", help="Multiplies them after that.  [default: 1/255]"),
        click.option("--imagenet", is_flag=True, help="The mean and scale of most PyTorch classifiers."),
        click.option("--bgr", is_flag=True, help="Give the model blue first, as Caffe2's classifiers want."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def _pixels(path: str, channels: int, size: tuple[int | None, int | None]) -> Any:
    """Bytes of the shape (height, width, channels), upright, and on white where they are transparent."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path, formats=["PNG", "JPEG"]) as file:
            image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip at 255
            image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
        if image.has_transparency_data and channels != 4:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        height, width = size
        image = ImageOps.fit(image.convert(_MODES[channels]), (width or image.width, height or image.height))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as problem:
        raise FormatError(f"cannot read the image {path}: {problem}") from None
    return np.atleast_3d(np.asarray(image))


def _channel_axis(name: str, wanted: Dims) -> int:
    """Counted from the end. Without a batch axis, only three channels tell an image from a sequence."""
    choices = {4: list(_MODES), 3: [3]}.get(len(wanted), [])
    axes = [axis for channels in choices for axis in (-3, -1) if wanted[axis] == channels]
    if not axes and not (len(wanted) == 4 and isinstance(wanted[1], str)):
        raise ValueError(f"input {name!r} needs the shape {shape_text(wanted)}, which is not that of images")
    return axes[0] if axes else -3


@dataclass(frozen=True)
class ImageSettings:
    """How pixels become numbers: (pixel - mean) * scale."""

    size: tuple[int, int] | None = None
    mean: tuple[float, ...] | None = None
    scale: tuple[float, ...] | None = None
    imagenet: bool = False
    bgr: bool = False

    def __post_init__(self) -> None:
        if self.imagenet and (self.mean or self.scale):
            raise ValueError("--imagenet sets the mean and the scale, so leave out --mean and --scale")
        if self.mean and all(0 < number < 1 for number in self.mean):
            meant = ",".join(f"{255 * number:g}" for number in self.mean)
            raise ValueError(f"--mean is subtracted from pixels of 0 to 255, so give {meant}, or --imagenet")

    def refuse_if_unused(self, has_image: bool) -> None:
        if not has_image and self != ImageSettings():
            options = "--size, --mean, --scale, --imagenet and --bgr"
            raise ValueError(f"{options} are for PNG and JPEG files, and none is given")

    def read(self, path: str, name: str, wanted: Dims | None, dtype: DType) -> Any:
        """For the input `name`. By default it is a batch of one, with three channels that come first."""
        wanted = wanted or ("batch", 3, "height", "width")
        axis = _channel_axis(name, wanted)
        sizes = [n if isinstance(n, int) else None for n in wanted[-3:]]
        channels = sizes.pop(axis)
        height, width = sizes
        pixels = _pixels(path, channels or 3, self.size or (height, width))
        mean = IMAGENET_MEAN if self.imagenet else self.mean or (0,)
        scale = IMAGENET_SCALE if self.imagenet else self.scale or (1 / 255 if dtype.kind == "f" else 1,)
        if wrong := {len(mean), len(scale)} - {1, pixels.shape[2]}:
            counts = f"one number, or one for each of the {pixels.shape[2]} channels of {name!r}"
            raise ValueError(f"the mean and the scale each need {counts}; got {min(wrong)}")
        x = (pixels - np.array(mean)) * scale
        if self.bgr and x.shape[2] > 1:
            x[..., :3] = x[..., 2::-1].copy()
        return np.moveaxis(x[None] if len(wanted) == 4 else x, -1, axis)
