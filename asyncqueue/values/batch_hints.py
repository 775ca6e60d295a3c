"""The types of one job's item and result, read from a batch handler's lists."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from asyncqueue.errors import ConfigurationError
from asyncqueue.values.checks import brief
from asyncqueue.values.signatures import Signature


def item(handler: Signature) -> Any:
    """The T of `items: list[T]`."""
    items = handler.parameters[0].name
    for name in handler.required():
        if name != items:
            raise ConfigurationError(
                f"{handler.name}(): a batch handler is passed only its items; "
                f"give '{name}' a default, or Depends()"
            )
    handler.hint(items)  # raises if the annotation can't be read
    return _element(handler, f"'{items}'", handler.plain_hint(items))


def result(handler: Signature, returned: Any) -> Any:
    """The R of `list[R | Exception]`, and None too if the handler may return no list."""
    results = []
    for option in _options(returned):
        element = option if option is NoneType else _element(handler, "the result", option)
        results += [each for each in _options(element) if not _is_exception(each)]
    return Union[tuple(results)] if results else None  # noqa: UP007


def _element(handler: Signature, what: str, hint: Any) -> Any:
    if hint is not Any and (get_origin(hint) or hint) not in (list, Sequence, Iterable):
        raise ConfigurationError(
            f"{handler.name}(): {what} of a batch handler must be annotated as a list, "
            f"got {brief(hint)}"
        )
    return next(iter(get_args(hint)), Any)


def _options(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _is_exception(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, BaseException)
