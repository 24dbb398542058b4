"""What a picture of a model shows: its flow of data, as boxes and arrows, with each repeated block shown once."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from minifw.io.layers import Layer, Outline, sources
from minifw.ops.schema import REGISTRY
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.runtime.repeats import Repeat, find_repeats, kind_of
from minifw.tensor_types import TensorType

LEAST_BLOCK = 3
"""Operators. Folding fewer saves no room."""
MAX_IN_BOX = 5
"""Steps that do more than move elements."""
COMFORTABLE_BOXES = 60
"""In a picture with more, blocks count as equal even if their weights have other shapes."""
TELLING_ARGUMENTS = ("kernel", "stride", "group", "dilation", "global_pooling")
"""How the names start of the arguments that a picture shows."""

_MEASURES = ("Shape", "Size")
_UNSEEN = ("Alias", "Identity")
_MOVES = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "ExpandDims", "Split", "Slice", "StridedSlice", "Concat")
_MAIN_WORDS = ("Conv", "FC", "MatMul", "Gemm", "Pool", "Attention", "LSTM", "GRU", "RNN")


class Arrow(NamedTuple):
    """An end is the position of a step, or the name of one of the model's inputs or outputs."""

    tail: int | str
    head: int | str
    type: TensorType | None


class Step(NamedTuple):
    """An operator that works on data."""

    layer: Layer
    arrows: list[Arrow]
    """Those that lead to it."""
    weight: TensorType | None
    """Its first one with several axes."""


@dataclass
class Group:
    """The whole model, or the first of `count` equal blocks."""

    count: int = 1
    varies: bool = False
    """The weights of its later blocks have other shapes."""
    boxes: dict[int, list[Step]] = field(default_factory=dict)
    """By the position of the first step in each."""
    groups: list["Group"] = field(default_factory=list)

    @property
    def size(self) -> int:
        return len(self.boxes) + sum(group.size for group in self.groups)


class Sketch(NamedTuple):
    whole: Group
    arrows: list[Arrow]


def main_word(op: OperatorDef) -> str | None:
    """The family of a layer that gets a box of its own."""
    return next((word for word in _MAIN_WORDS if word in op.type), None)


def _makes_data(op: OperatorDef) -> bool:
    return op.type in REGISTRY and (REGISTRY[op.type].traits.effect or REGISTRY[op.type].traits.random)


def _steps(outline: Outline) -> tuple[list[Step], list[Arrow]]:
    """The steps, and the arrows to the outputs. What follows from weights and shapes alone is left out."""
    ops = [layer.op for layer in outline.layers]
    feeding = {writer for pairs in sources(ops) for _, writer in pairs}
    origins: dict[str, tuple[int | str, TensorType | None]] = {name: (name, None) for name in outline.inputs}
    steps: list[Step] = []
    for i, layer in enumerate(outline.layers):
        op = layer.op
        typed = dict(zip(op.input, layer.inputs, strict=True))
        arrows = [Arrow(origins[name][0], len(steps), x) for name, x in typed.items() if name in origins]
        is_result = i not in feeding or any(name in outline.outputs for name in op.output)
        origin: int | str | None = None
        if op.type in _UNSEEN and arrows and not layer.problem:
            origin = arrows[0].tail
        elif (arrows and op.type not in _MEASURES) or _makes_data(op) or is_result or layer.problem:
            origin = len(steps)
            matrices = (x for name, x in typed.items() if x and x.ndim > 1 and name in outline.weights)
            steps.append(Step(layer, arrows, next(matrices, None)))
        for name, y in zip(op.output, layer.outputs, strict=True):
            origins.pop(name, None)
            if origin is not None:
                origins[name] = origin, y
    ends = [Arrow(origins[name][0], name, origins[name][1]) for name in outline.outputs if name in origins]
    return steps, [arrow for arrow in ends if arrow.tail != arrow.head]


def _bare(position: int, step: Step, with_sizes: bool) -> OperatorDef:
    """A step as far as the picture tells it from others."""
    op = step.layer.op
    bare = OperatorDef(type=op.type, input=[repr(arrow.tail) for arrow in step.arrows], output=[repr(position)])
    bare.arg.extend(argument for argument in op.arg if argument.name.startswith(TELLING_ARGUMENTS))
    bare.engine = repr((step.layer.problem, with_sizes and step.weight and step.weight.shape))
    return bare


class _Folding:
    def __init__(self, steps: Sequence[Step], with_sizes: bool) -> None:
        self._steps = steps
        self._readers = Counter(arrow.tail for step in steps for arrow in step.arrows)
        self._bare = [_bare(position, step, with_sizes) for position, step in enumerate(steps)]
        self.whole = Group()
        self.homes = [self.whole] * len(steps)
        """Each step's innermost group."""
        self._shown = list(range(len(steps)))
        """The step of a first block that stands for each."""
        self._hidden_in: dict[int, int] = {}
        """For a step of a later block, where the first block starts."""

    def _is_sequel(self, position: int) -> bool:
        """Whether a step belongs with the one before it, as an activation does."""
        step = self._steps[position]
        is_alone = [arrow.tail for arrow in step.arrows] == [position - 1] and self._readers[position - 1] == 1
        return is_alone and not main_word(step.layer.op)

    def _repeats(self, start: int, stop: int) -> list[Repeat]:
        """Each is moved on, where it can be, so that its blocks do not start with a sequel."""
        moved: list[Repeat] = []
        for found in reversed(find_repeats(self._bare[start:stop], LEAST_BLOCK)):
            repeat = found._replace(start=start + found.start)
            if all(step.layer.op.type in _MOVES for step in self._steps[repeat.start : repeat.stop]):
                continue
            while repeat.stop < stop and all(map(self._is_sequel, [*repeat.starts, repeat.stop])):
                if kind_of(self._bare[repeat.start]) != kind_of(self._bare[repeat.stop]):
                    break
                repeat = repeat._replace(start=repeat.start + 1)
            moved.append(repeat)
            stop = repeat.start
        return moved[::-1]

    def fold(self, start: int, stop: int, group: Group) -> None:
        repeats = self._repeats(start, stop)
        for repeat in repeats:
            first = repeat.start
            second = first + repeat.length
            end = repeat.stop
            shapes = [step.weight and step.weight.shape for step in self._steps[first:end]]
            group.groups.append(inner := Group(repeat.count, shapes != shapes[: repeat.length] * repeat.count))
            self.homes[first:second] = [inner] * repeat.length
            self.fold(first, second, inner)
            self._shown[second:end] = self._shown[first:second] * (repeat.count - 1)
            self._hidden_in.update(dict.fromkeys(range(second, end), first))
        if repeats:  # a lesser repeat that overlapped one of these may still fit beside it
            bounds = [start, *(bound for repeat in repeats for bound in (repeat.start, repeat.stop)), stop]
            for gap_start, gap_stop in zip(bounds[::2], bounds[1::2], strict=True):
                self.fold(gap_start, gap_stop, group)

    def is_shown(self, position: int) -> bool:
        return position not in self._hidden_in

    def arrows(self, arrows: Iterable[Arrow]) -> list[Arrow]:
        """An arrow into a later block is kept only if it comes from before the first."""
        kept: dict[tuple[int | str, ...], TensorType | None] = {}
        for tail, head, x in arrows:
            is_inner = isinstance(head, int) and isinstance(tail, int) and tail >= self._hidden_in.get(head, head)
            if not is_inner:
                kept.setdefault(tuple(self._shown[end] if isinstance(end, int) else end for end in (tail, head)), x)
        return [Arrow(tail, head, x) for (tail, head), x in kept.items()]


def _may_join(step: Step, box: Sequence[Step], is_only_reader: bool) -> bool:
    """For a step that reads from that box alone."""
    if step.layer.problem or box[-1].layer.problem or main_word(step.layer.op):
        return False
    has_room = sum(other.layer.op.type not in _MOVES for other in box) < MAX_IN_BOX
    return step.layer.op.type in _MOVES or (is_only_reader and has_room)


def _boxed(steps: Sequence[Step], ends: Sequence[Arrow], folds: bool, with_sizes: bool) -> Sketch:
    """A step joins the box before it if it only moves elements, or if it is a lesser one that alone follows."""
    folding = _Folding(steps, with_sizes)
    if folds:
        folding.fold(0, len(steps), folding.whole)
    arrows = folding.arrows([*(arrow for step in steps for arrow in step.arrows), *ends])
    leaving = Counter(arrow.tail for arrow in arrows)
    tails = defaultdict[int | str, list[int | str]](list)
    for arrow in arrows:
        tails[arrow.head].append(arrow.tail)
    box_of: dict[int | str, int] = {}
    for i in filter(folding.is_shown, range(len(steps))):
        boxes = folding.homes[i].boxes
        before, *others = {box_of.get(tail, i) for tail in tails[i]} or {i}
        is_only_reader = [leaving[tail] for tail in tails[i]] == [1]
        joins = not others and before in boxes and _may_join(steps[i], boxes[before], is_only_reader)
        box_of[i] = before if joins else i
        boxes.setdefault(box_of[i], []).append(steps[i])
    between = (Arrow(box_of.get(tail, tail), box_of.get(head, head), x) for tail, head, x in arrows)
    return Sketch(folding.whole, [*dict.fromkeys(arrow for arrow in between if arrow.tail != arrow.head)])


def sketch(outline: Outline, folds: bool = True) -> Sketch:
    steps, ends = _steps(outline)
    exact = _boxed(steps, ends, folds, with_sizes=True)
    if exact.whole.size <= COMFORTABLE_BOXES:
        return exact
    return min(exact, _boxed(steps, ends, folds, with_sizes=False), key=lambda each: each.whole.size)
