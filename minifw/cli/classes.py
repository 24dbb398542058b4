"""A classifier's best guesses."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minifw.proto.files import FormatError

SUM_TOLERANCE = 1e-2
"""How near to 1 a row must add up to pass for probabilities. float16 needs this much."""


class Guess(NamedTuple):
    number: int
    label: str | None
    score: float
    probability: float


def read_labels(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig").rstrip()
    except UnicodeDecodeError:
        raise FormatError(f"{path} is not UTF-8 text, with a label on each line") from None
    if not text:
        raise FormatError(f"{path} is empty; it needs a label on each line")
    return [line.strip() for line in text.split("\n")]


def as_scores(y: Any) -> Any:
    """A row for each example and a column for each class, or None if `y` is not like that."""
    rows = np.atleast_2d(y)
    is_scores = y.dtype.kind == "f" and rows.shape[1] > 1 and set(rows.shape[2:]) <= {1}
    return rows.reshape(rows.shape[:2]) if is_scores else None


def _probabilities(scores: Any) -> Any:
    """The scores if they are probabilities, and otherwise their softmax."""
    if scores.min() >= 0 and abs(scores.sum() - 1) < SUM_TOLERANCE:
        return scores
    with np.errstate(invalid="ignore"):
        powers = np.exp(scores - scores.max())
    return powers / powers.sum()


def best_guesses(scores: Any, count: int, labels: list[str] | None) -> list[Guess]:
    """From one example's scores."""
    probabilities = _probabilities(scores.astype(np.float64))
    best = np.argsort(-scores, kind="stable")[:count].tolist()
    return [Guess(i, labels[i] if labels else None, float(scores[i]), float(probabilities[i])) for i in best]
