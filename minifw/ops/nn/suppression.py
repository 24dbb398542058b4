"""Choosing among a detector's boxes."""

from typing import Any

from minifw import tuning
from minifw.ops.context import Context
from minifw.ops.schema import Gapped
from minifw.ops.shape_rules import FLOATS, INTEGERS, require_kind, require_single
from minifw.refusals import Refusal, require
from minifw.tensor_types import FLOAT16, FLOAT32, INT64, Array, ArrayModule, type_of


def _overlapping(xp: ArrayModule, first: Array, second: Array, threshold: float) -> Array:
    """For each pair of boxes, whether their intersection exceeds that share of their union.

    Boxes are columns: two lower bounds, two upper bounds and the area.
    """
    first = first[:, :, None]
    second = second[:, None, :]
    sides = xp.maximum(xp.minimum(first[2:4], second[2:4]) - xp.maximum(first[:2], second[:2]), 0)
    shared = sides[0] * sides[1]
    union = first[4] + second[4] - shared
    return shared / xp.where(union > 0, union, xp.inf) > threshold


def _unsuppressed(xp: ArrayModule, overlaps: Array) -> Array:
    """Which boxes no earlier one overlaps that is itself kept. Each round settles one more at least."""
    turns = xp.arange(len(overlaps))
    suppresses = overlaps & (turns[:, None] < turns)
    kept = ~suppresses.any(axis=0)
    while ((again := ~suppresses[kept].any(axis=0)) != kept).any():
        kept = again
    return kept


def _greedy_choice(xp: ArrayModule, boxes: Array, candidates: Array, limit: int, threshold: float) -> Array:
    """From the numbers of some boxes, the best first, those that are kept."""
    kept = candidates[:0]
    for start in range(0, len(candidates), tuning.SUPPRESSED_BLOCK):
        block = candidates[start : start + tuning.SUPPRESSED_BLOCK]
        if len(kept):
            block = block[~_overlapping(xp, boxes.take(kept, axis=1), boxes.take(block, axis=1), threshold).any(axis=0)]
        rivals = boxes.take(block, axis=1)
        kept = xp.concatenate([kept, block[_unsuppressed(xp, _overlapping(xp, rivals, rivals, threshold))]])
        if len(kept) >= limit:
            break
    return kept[:limit]


def _number(port: str, x: Array, kinds: str) -> Any:
    """None for an input that is left out or empty."""
    if x is None or not x.size:
        return None
    require_single(port, type_of(x), kinds)
    return x.item()


class NonMaxSuppression(
    Gapped, inputs="boxes scores limit? iou_threshold? score_threshold?", outputs="chosen", sized_by_data=True
):
    """For each image and class, up to `limit` boxes by falling score, without those that a chosen one overlaps.

    `boxes` is (N, B, 4): two opposite corners, or with `center_point_box` the centre and the sides. `scores` is
    (N, classes, B), and must exceed `score_threshold`. Boxes overlap if their intersection over their union exceeds
    `iou_threshold`. That and `limit` are 0 if left out. Each row of the result is (image, class, box).
    """

    center_point_box: bool = False

    def bounds(self, xp: ArrayModule, boxes: Array) -> Array:
        """One image's boxes, as `_overlapping` takes them."""
        first, second = boxes.T[:2], boxes.T[2:]
        if self.center_point_box:
            low, high = first - second / 2, first + second / 2
        else:
            low, high = xp.minimum(first, second), xp.maximum(first, second)
        return xp.concatenate([low, high, (high - low)[:1] * (high - low)[1:]])

    def forward(self, ctx: Context, *inputs: Array) -> list[Array]:
        xp = ctx.xp
        boxes, scores, *settings = self.with_gaps(inputs)
        require_kind("boxes", type_of(boxes), FLOATS)
        require_kind("scores", type_of(scores), FLOATS)
        if scores.ndim != 3 or boxes.shape != (*scores.shape[::2], 4):
            raise Refusal(f"boxes must be (N, B, 4), and scores (N, classes, B); got {boxes.shape} and {scores.shape}")
        limit = _number("limit", settings[0], INTEGERS) or 0
        overlap = _number("iou_threshold", settings[1], FLOATS) or 0
        least = _number("score_threshold", settings[2], FLOATS)
        require(0 <= overlap <= 1, f"iou_threshold must be from 0 to 1; got {overlap}")
        boxes, scores = (x.astype(FLOAT32) if x.dtype == FLOAT16 else x for x in (boxes, scores))
        eligible = xp.ones(scores.shape, bool) if least is None else scores > least
        chosen = [xp.zeros((0, 3), INT64)]
        for image in range(len(boxes) if limit > 0 and scores.size else 0):
            bounds = self.bounds(xp, boxes[image])
            for label in xp.flatnonzero(eligible[image].any(axis=1)).tolist():
                candidates = xp.flatnonzero(eligible[image, label])
                candidates = candidates[xp.argsort(-scores[image, label][candidates], kind="stable")]
                kept = _greedy_choice(xp, bounds, candidates, limit, overlap)
                chosen.append(xp.stack([xp.full_like(kept, image), xp.full_like(kept, label), kept], axis=1))
        return [xp.concatenate(chosen)]
