"""The library's log. It follows the program's structlog or `logging`, and changes neither.

A line goes to structlog if that is configured, or else to the logger `asyncqueue` if a handler
would get it, or else to standard error. Errors also go to Sentry, if the program has set it up.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partialmethod
from typing import Any

import structlog

logger = logging.getLogger("asyncqueue")


class JobFailure(Exception):
    """Stands for a failure that raised nothing in this process, such as an expired lock."""


class _Log:
    """Pass tracebacks as text (`exception=`), never as `exc_info`: structlog's default renderer
    and Sentry both show each frame's variables, and those hold payloads and passwords."""

    shortcut: Callable[[str, dict[str, Any]], bool] | None = None
    """Set by the command line, to print the commonest lines faster. Returns whether it did."""
    stand_in: object = None
    """The command line's structlog processors, if they should give way to the program's logging."""

    def _write(
        self, level: int, event: str, cause: BaseException | None = None, /, **fields: Any
    ) -> None:
        try:
            if self.shortcut and self.shortcut(event, fields):
                return
            with _reported(event, cause, fields) if level >= logging.ERROR else nullcontext():
                self._print(level, event, cause, fields)
        except Exception:
            pass  # a closed pipe or a broken processor must not strand a job

    def _print(
        self, level: int, event: str, cause: BaseException | None, fields: dict[str, Any]
    ) -> None:
        if structlog.is_configured() and structlog.get_config()["processors"] is not self.stand_in:
            target = structlog.get_logger(logger.name)
        elif is_handled(logger):
            _record(level, event, cause, fields)
            return
        else:  # structlog's default is standard output, which belongs to the host program
            target = structlog.wrap_logger(
                structlog.PrintLogger(sys.stderr),
                wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
            )
        getattr(target, logging.getLevelName(level).lower())(event, **fields)

    def failure(self, event: str, cause: BaseException | None, /, **fields: Any) -> None:
        """Log a job's final failure. `cause`, if there is one, loses its frames' variables."""
        if cause is None:
            cause = JobFailure(fields.get("error", event))
        self._write(logging.ERROR, event, cause, **fields)

    debug = partialmethod(_write, logging.DEBUG)
    info = partialmethod(_write, logging.INFO)
    warning = partialmethod(_write, logging.WARNING)
    error = partialmethod(_write, logging.ERROR)
    critical = partialmethod(_write, logging.CRITICAL)


def is_handled(start: logging.Logger) -> bool:
    """Whether a logger's records reach a handler that does anything with them."""
    if any(type(handler) is not logging.NullHandler for handler in start.handlers):
        return True
    return start.propagate and start.parent is not None and is_handled(start.parent)


@contextmanager
def _reported(event: str, cause: BaseException | None, fields: dict[str, Any]) -> Iterator[None]:
    """Send an error to Sentry, if the program uses it, around the writing of its line.

    Whether Sentry makes events of log records depends on its version and options, so it is told
    directly, and whatever it then makes of the line is dropped.
    """
    with ExitStack() as stack:
        if sentry := sys.modules.get("sentry_sdk"):
            with suppress(Exception):  # the line must still be written
                scope = stack.enter_context(sentry.new_scope())
                for key, value in fields.items():
                    scope.set_extra(key, value)
                for key in fields.keys() & {"task", "queue", "job_id"}:
                    scope.set_tag(key, fields[key])
                if cause is None:
                    # Given no threads, Sentry would attach this one's stack and its variables.
                    report = {"message": event, "level": "error", "threads": {"values": []}}
                    sentry.capture_event(report)
                else:
                    drop_variables(cause)
                    sentry.capture_exception(cause)
                scope.add_event_processor(lambda event, hint: None)
        yield


@contextmanager
def reported_already(loggers: Collection[str]) -> Iterator[None]:
    """Keep Sentry from making a second event of what these loggers say about a job's failure."""
    sentry = sys.modules.get("sentry_sdk")
    with sentry.new_scope() if sentry else nullcontext() as scope:
        if scope is not None:
            scope.add_event_processor(
                lambda event, hint: None if event.get("logger") in loggers else event
            )
        yield


def _record(level: int, event: str, cause: BaseException | None, fields: dict[str, Any]) -> None:
    if not logger.isEnabledFor(level):
        return
    fields = {**structlog.contextvars.get_contextvars(), **fields}
    blocks = [str(text) for key in ("exception", "stack") if (text := fields.pop(key, None))]
    # The values are arguments, so that lines of one kind share a template to be grouped by.
    template = " ".join([event, *(f"{key}=%r" for key in fields)])
    record = logger.makeRecord(logger.name, level, __file__, 0, template, (*fields.values(),), None)
    for key, value in fields.items():
        vars(record).setdefault(key, value)
    if cause is not None:
        drop_variables(cause)
        record.exc_info = type(cause), cause, cause.__traceback__
    record.exc_text = "\n".join(blocks) or None
    logger.handle(record)


def drop_variables(error: BaseException) -> None:
    """Give an error, and those that led to it, tracebacks that hold only files and lines."""
    from tblib import Traceback

    pending: list[BaseException | None] = [error]
    seen: set[int] = set()
    while pending:
        each = pending.pop()
        if each is None or id(each) in seen:
            continue
        seen.add(id(each))
        if each.__traceback__ is not None:
            BaseException.with_traceback(each, Traceback(each.__traceback__).as_traceback())
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        pending += [each.__cause__, each.__context__, *members]


log = _Log()
