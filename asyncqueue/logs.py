"""The library's logger. It follows the host's structlog set-up and never changes it."""

from __future__ import annotations

import sys
from typing import Any

import structlog


class _Log:
    def __getattr__(self, level: str) -> Any:
        if structlog.is_configured():
            return getattr(structlog.get_logger("asyncqueue"), level)
        # structlog's default is standard output, which belongs to the host program.
        logger = structlog.wrap_logger(
            structlog.PrintLogger(sys.stderr),
            wrapper_class=structlog.make_filtering_bound_logger(20),
        )
        return getattr(logger, level)


# Pass tracebacks as text (`exception=`), never as `exc_info`: structlog's default renderer
# prints each frame's local variables, and those hold payloads and passwords.
log: Any = _Log()
