"""The pytest fixture.

pytest loads this in every run wherever asyncqueue is installed, so it is shipped as a top-level
module (see pyproject.toml), and imports nothing of the package until a test asks for the fixture.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from asyncqueue import App
    from asyncqueue.testing import Harness


@pytest.fixture
def asyncqueue_harness() -> Iterator[Callable[..., Harness]]:
    """`asyncqueue_harness(app)` enters an `asyncqueue.testing.Harness` until the test ends."""
    from asyncqueue.testing import Harness

    with ExitStack() as stack:

        def enter(app: App, **options: Any) -> Harness:
            return stack.enter_context(Harness(app, **options))

        yield enter
