"""An app's way to its store, from any event loop, thread or forked process."""

from asyncqueue.client.client import Client
from asyncqueue.client.session import Session

__all__ = ["Client", "Session"]
