"""What makes a function a `brew` helper: it takes its defaults from the model and from `arg_scope` blocks."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from types import MappingProxyType
from typing import Any

from minifw.modeling.model_helper import ModelHelper

Helper = Callable[..., Any]

_defaults: ContextVar[Mapping[str, Mapping[str, Any]]] = ContextVar("arg_scope", default=MappingProxyType({}))


@contextmanager
def arg_scope(single_helper_or_list: Helper | Iterable[Helper], **kwargs: Any) -> Iterator[None]:
    """Give the helpers these default keywords within a block, in this thread."""
    helpers = [single_helper_or_list] if callable(single_helper_or_list) else single_helper_or_list
    outer = _defaults.get()
    token = _defaults.set({**outer, **{f.__name__: {**outer.get(f.__name__, {}), **kwargs} for f in helpers}})
    try:
        yield
    finally:
        _defaults.reset(token)


def helper(function: Helper, name: str = "") -> Helper:
    """`function(model, ...)`, with the defaults that its caller has not overridden."""
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    names = list(parameters)

    @wraps(function)
    def call(model: ModelHelper, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(model, ModelHelper):
            raise TypeError(f"brew.{call.__name__} takes a ModelHelper first; got {type(model).__name__}")
        defaults = {key: value for key, value in model.arg_scope.items() if takes_any or key in parameters}
        defaults |= _defaults.get().get(call.__name__, {})
        for positional in names[1 : 1 + len(args)]:
            defaults.pop(positional, None)
        return function(model, *args, **defaults | kwargs)

    call.__name__ = name or function.__name__
    return call
