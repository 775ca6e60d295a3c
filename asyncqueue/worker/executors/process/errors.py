"""Exceptions that cross between processes with their class, attributes, causes and tracebacks."""

from __future__ import annotations

import io
import pickle
from contextlib import suppress
from types import TracebackType
from typing import Any

from tblib.pickling_support import pickle_traceback

from asyncqueue.stores.contract.records import Failure
from asyncqueue.worker import outcomes
from asyncqueue.worker.executors.process.messages import Raised

_LINKS = ("__cause__", "__context__", "__suppress_context__", "__traceback__")


def pack(error: BaseException, *, final: bool = False) -> Raised:
    """With `final`, the error is about the arguments or the result, and no retry would help."""
    failure, pickled = outcomes.describe(error, trace=not final), io.BytesIO()
    with suppress(Exception):  # the text still gets through
        _Pickler(pickled).dump(error)
    return Raised(pickled.getvalue(), failure.type, failure.message, failure.traceback, final)


def unpack(raised: Raised) -> BaseException:
    try:
        error: BaseException = pickle.loads(raised.pickled)
    except Exception:  # its class exists only in the other process
        kind: type[Exception] = type(raised.type, (Exception,), {})
        error = kind(raised.message)
    vars(error)["stored_failure"] = Failure(raised.type, raised.message, raised.traceback)
    if raised.final:
        vars(error)["final"] = True
    return error


def portable(value: Any) -> Any:
    """The value if it can be pickled, or else its repr."""
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:
        return repr(value)
    return value


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, TracebackType):
            return pickle_traceback(value)
        if isinstance(value, BaseException):
            links = {name: getattr(value, name) for name in _LINKS}
            return *_reduce(value), links, None, None, _link
        return NotImplemented


def _reduce(error: BaseException) -> tuple[Any, tuple[Any, ...]]:
    if isinstance(error, BaseExceptionGroup):
        return BaseExceptionGroup, (error.message, error.exceptions)
    with suppress(Exception):
        pickled = pickle.dumps(error)
        if str(pickle.loads(pickled)) == str(error):
            return pickle.loads, (pickled,)
    # Many exceptions take other arguments than they pass on, or hold a connection or a response.
    # A class that was defined inside a function gives way to its nearest base.
    kind = next(kind for kind in type(error).__mro__ if portable(kind) is kind)
    attributes = {name: portable(value) for name, value in vars(error).items()}
    return _rebuild, (kind, tuple(map(portable, error.args)), attributes)


def _rebuild(
    kind: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]
) -> BaseException:
    error = kind.__new__(kind, *args)
    _link(error, {"args": args})
    vars(error).update(attributes)
    return error


def _link(error: BaseException, values: dict[str, Any]) -> None:
    for name, value in values.items():
        BaseException.__setattr__(error, name, value)  # its own class may be frozen
