"""Tables of conversion rules, and the error for what they do not cover."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from minifw.refusals import printable

Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)


def registering(table: dict[str, Rule]) -> Callable[[str], Callable[[R], R]]:
    def for_names(names: str) -> Callable[[R], R]:
        def register(rule: R) -> R:
            table.update(dict.fromkeys(names.split(), rule))
            return rule

        return register

    return for_names


class ConversionError(RuntimeError):
    """What cannot be converted, all at once."""

    def __init__(self, task: str, problems: Iterable[tuple[str, str, object]]) -> None:
        """A problem is an operator's type, its first output and a reason."""
        self.problems = list(problems)
        places: dict[tuple[str, str], list[str]] = {}
        for kind, place, reason in self.problems:
            places.setdefault((kind, str(reason).partition("\n")[0]), []).append(place)
        lines = [
            f"  {kind} at {first!r}{f' and {len(others)} more' if others else ''}: {reason}"
            for (kind, reason), (first, *others) in places.items()
        ]
        super().__init__("\n".join(map(printable, [f"cannot {task}", *lines])))
