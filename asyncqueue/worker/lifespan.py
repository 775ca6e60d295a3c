"""An app's lifespan, in whichever form it was given."""

from __future__ import annotations

import inspect
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Any

from asyncqueue.api.app import App, state_of
from asyncqueue.errors import ConfigurationError
from asyncqueue.values import checks


def lifespan_of(app: App) -> AbstractAsyncContextManager[Any]:
    made: Any = state_of(app).lifespan or nullcontext()
    if callable(made) and not isinstance(made, AbstractAsyncContextManager):
        if inspect.isasyncgenfunction(made):
            made = asynccontextmanager(made)
        made = made(app) if checks.signature(made).parameters else made()
    elif hasattr(made, "_recreate_cm"):  # what @asynccontextmanager makes can be entered only once
        made = made._recreate_cm()
    if not isinstance(made, AbstractAsyncContextManager):
        raise ConfigurationError(
            "lifespan= must be an async context manager, or a function that makes one, "
            "such as one decorated with @asynccontextmanager"
        )
    return made
