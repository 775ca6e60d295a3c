"""Logging for a process that the command line owns: JSON lines, or text for a person."""

from __future__ import annotations

import asyncio
import io
import json
import logging
import os
import sys
import time
from collections import deque
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from typing import Any

import click
import structlog
from pydantic_core import to_json
from structlog.contextvars import get_contextvars, merge_contextvars
from structlog.typing import Processor

from asyncqueue.cli import text
from asyncqueue.logs import is_handled, log, logger

Event = MutableMapping[str, Any]

LEVELS = ("debug", "info", "warning", "error", "critical")
FORMATS = ("auto", "json", "text")
_ATOMIC_WRITE = 4096
"""Up to this size, writes to a pipe by several processes don't mix."""
_COLOURS = {"debug": "blue", "info": "green", "warning": "yellow"}
_RECORD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


def configure(level: str, format: str) -> None:
    """Call it after importing the user's module: what that has set up is left alone."""
    number = logging.getLevelNamesMapping()[level.upper()]
    output = _Output(format)
    root = logging.getLogger()
    if all(map(_is_stock, root.handlers)):
        root.handlers = []
    if not structlog.is_configured():
        structlog.configure(
            processors=output.processors,
            wrapper_class=structlog.make_filtering_bound_logger(number),
            logger_factory=lambda *_: output,
            cache_logger_on_first_use=True,
        )
        if is_handled(logger):
            log.stand_in = output.processors
            logger.setLevel(logger.level or number)
        elif number <= logging.INFO:
            log.shortcut = output.shortcut
    if not root.handlers:
        root.handlers = [_Handler(output)]
        if root.level == logging.WARNING:
            root.setLevel(number)
        logging.captureWarnings(True)
    else:
        for handler in root.handlers:
            handler.addFilter(_add_context)


def _is_stock(handler: logging.Handler) -> bool:
    """Whether it came from a `basicConfig()` that chose neither a format nor a destination."""
    return (
        type(handler) is logging.StreamHandler
        and handler.stream is sys.stderr
        and getattr(handler.formatter, "_fmt", None) == logging.BASIC_FORMAT
    )


def _add_context(record: logging.LogRecord) -> bool:
    for key, value in get_contextvars().items():
        vars(record).setdefault(key, value)
    if (
        record.name == logger.name
    ):  # a format that names the job must not fail on the worker's lines
        for key in ("job_id", "task", "queue", "attempt"):
            vars(record).setdefault(key, None)
    return True


class _Output:
    """Renders and writes lines, as structlog's last processor and as its logger."""

    def __init__(self, format: str) -> None:
        self._stream = sys.stderr
        terminal = self._stream.isatty()
        self._colour = terminal and not os.environ.get("NO_COLOR")
        as_text = format == "text" or (format == "auto" and terminal)
        if not as_text and isinstance(self._stream, io.TextIOWrapper):
            self._stream.reconfigure(encoding="utf-8", errors="backslashreplace")
        self._render: Callable[[str, Event], str] = self._text if as_text else self._json
        self._second = (0, "")
        self._pending: deque[str] = deque()
        self.processors: list[Processor] = [merge_contextvars, self.process]

    def process(self, logger: object, level: str, event: Event) -> str:
        # Both become plain text: richer tracebacks show local variables, and so payloads.
        if "exc_info" in event:
            event = structlog.processors.format_exc_info(logger, level, event)
        if "stack_info" in event:
            event = structlog.processors.StackInfoRenderer()(logger, level, event)
        return self._render(level, event)

    def shortcut(self, event: str, fields: Event) -> bool:
        """Take the line that most jobs end with, and write it with the others of this loop turn.

        That is still before the store hears of them, so a crash loses no line of a settled job.
        """
        if event != "job completed" or structlog.get_config()["processors"] is not self.processors:
            return False
        if not self._pending:
            asyncio.get_running_loop().call_soon(self._flush)
        fields["event"] = event
        self._pending.append(self._render("info", fields))
        return True

    def msg(self, line: str) -> None:
        self._pending.append(line)
        self._flush()

    def _flush(self) -> None:
        chunk = ""
        with suppress(IndexError):  # other threads may be flushing too
            while True:
                line = self._pending.popleft()
                if chunk and len(chunk) + len(line) >= _ATOMIC_WRITE:
                    self._write(chunk)
                    chunk = ""
                chunk += f"{line}\n"
        self._write(chunk)

    def _write(self, chunk: str) -> None:
        # A closed terminal or a full disk must not fail the job that was logging.
        with suppress(OSError, ValueError):
            self._stream.write(chunk)
            self._stream.flush()

    debug = info = warning = warn = error = exception = critical = fatal = msg

    def _json(self, level: str, event: Event) -> str:
        second, millis = divmod(time.time_ns() // 1_000_000, 1000)
        if second != self._second[0]:
            self._second = second, time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))
        fields = {
            "timestamp": f"{self._second[1]}.{millis:03}Z",
            "level": level,
            "event": None,
            **event,
        }
        try:
            return to_json(fields, fallback=repr, inf_nan_mode="strings").decode()
        except Exception:  # a lone surrogate, binary data or a cycle
            return json.dumps({key: _plain(value) for key, value in fields.items()})

    def _text(self, level: str, event: Event) -> str:
        blocks = [str(block) for key in ("exception", "stack") if (block := event.pop(key, None))]
        message = text.block(str(event.pop("event", "")))
        words = [
            self._paint(time.strftime("%H:%M:%S"), dim=True),
            self._paint(f"{level:7}", fg=_COLOURS.get(level, "red")),
            self._paint(f"{message:16}", bold=True),
            *(self._paint(f"{key}=", dim=True) + _word(value) for key, value in event.items()),
        ]
        return "\n".join([" ".join(words).rstrip(), *map(text.block, blocks)])

    def _paint(self, words: str, **style: Any) -> str:
        return click.style(words, **style) if self._colour else words


def _plain(value: object) -> object:
    if value is None or isinstance(value, str | int):
        return value
    with suppress(Exception):
        return repr(value)
    return f"<{type(value).__name__}>"


def _word(value: object) -> str:
    word = str(_plain(value))
    return text.line(repr(word) if isinstance(value, str) and " " in word else word)


class _Handler(logging.Handler):
    """Gives the standard library's records the same shape, and the same job context."""

    def __init__(self, output: _Output) -> None:
        super().__init__()
        self._output = output

    def emit(self, record: logging.LogRecord) -> None:
        try:
            event = {"event": record.getMessage(), "logger": record.name, **get_contextvars()}
            event.update(item for item in vars(record).items() if item[0] not in _RECORD_FIELDS)
            if record.exc_text:
                event["exception"] = record.exc_text
            elif record.exc_info:
                event["exc_info"] = record.exc_info
            if record.stack_info:
                event["stack"] = record.stack_info
            self._output.msg(self._output.process(None, record.levelname.lower(), event))
        except Exception:
            self.handleError(record)
