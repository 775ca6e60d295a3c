"""What asyncmy offers only under private names. Should one go, only some comfort goes with it."""

from __future__ import annotations

import asyncio
from typing import Any

from asyncmy.constants.CLIENT import SSL
from asyncmy.cursors import Cursor


class QuietCursor(Cursor):
    async def _show_warnings(self, conn: object) -> None:
        """asyncmy would fetch and log one for each duplicate id, and on MySQL for each upsert."""


def transport_of(connection: Any) -> asyncio.Transport | None:
    transport: asyncio.Transport | None = getattr(connection, "_transport", None)
    return transport


def lacks_tls(connection: Any) -> bool:
    """Whether the server's greeting offered no TLS. asyncmy starts a handshake regardless."""
    offered = getattr(connection, "server_capabilities", 0)
    return bool(offered) and not offered & SSL
