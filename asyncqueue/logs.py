"""The library's logger. It follows the host's structlog set-up and never changes it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partialmethod
from typing import Any

import structlog

_INFO = 20


class _Log:
    """Pass tracebacks as text (`exception=`), never as `exc_info`: structlog's default renderer
    prints each frame's local variables, and those hold payloads and passwords."""

    shortcut: Callable[[str, dict[str, Any]], bool] | None = None
    """Set by the command line, to print the commonest lines faster. Returns whether it did."""

    def _write(self, level: str, event: str, /, **fields: Any) -> None:
        try:
            if self.shortcut and self.shortcut(event, fields):
                return
            if structlog.is_configured():
                logger = structlog.get_logger("asyncqueue")
            else:  # structlog's default is standard output, which belongs to the host program
                logger = structlog.wrap_logger(
                    structlog.PrintLogger(sys.stderr),
                    wrapper_class=structlog.make_filtering_bound_logger(_INFO),
                )
            getattr(logger, level)(event, **fields)
        except Exception:
            pass  # a closed pipe or a broken processor must not strand a job

    def failure(self, event: str, cause: BaseException | None, /, **fields: Any) -> None:
        """Log a job's final failure. `cause` is what its handler raised, if it raised."""
        self._write("error", event, **fields)

    debug = partialmethod(_write, "debug")
    info = partialmethod(_write, "info")
    warning = partialmethod(_write, "warning")
    error = partialmethod(_write, "error")
    critical = partialmethod(_write, "critical")


log = _Log()
