"""redis-py's errors and Redis's refusals, as the library's errors."""

from __future__ import annotations

import re

from redis import exceptions

from asyncqueue.errors import (
    AsyncQueueError,
    ConfigurationError,
    IncompatibleStore,
    StoreAccessDenied,
    StoreError,
    StoreFull,
    StoreUnavailable,
)
from asyncqueue.stores.contract.store import FORMAT
from asyncqueue.stores.redis.connection.endpoint import Address, Endpoint, show

_PASSING = ("BUSY ", "LOADING", "MISCONF", "NOREPLICAS", "MASTERDOWN", "CLUSTERDOWN", "UNBLOCKED")
_PASSING_KINDS = (exceptions.AskError, exceptions.TryAgainError, exceptions.ClusterDownError)
_DEMOTED = ("READONLY", "readonly replica", "used with replica instances", "Pipeline with MASTER")
_DENIED = ("NOPERM", "ACL failure", "The user executing the script")


class FeaturesChanged(StoreUnavailable):
    """A script that was built for a queue's features found others there, and did nothing."""


class EarlierFormat(IncompatibleStore):
    """A script found the store or its queue still to be migrated, and did nothing."""


class DifferentSlots(StoreError):
    """A script was given the keys of two queues, and the server keeps those apart."""


def is_demoted(error: Exception) -> bool:
    return isinstance(error, exceptions.ReadOnlyError) or (
        isinstance(error, exceptions.ResponseError)
        and any(words in str(error) for words in _DEMOTED)
    )


def text_of(error: Exception) -> str:
    """One line, without the arguments that Redis quotes from a command that it doesn't know."""
    said = str(error).partition(", with args beginning with")[0]
    return " ".join(said.split())[:300] or type(error).__name__


def translate(error: Exception, address: Address, endpoint: Endpoint) -> AsyncQueueError:
    server, text = f"Redis at {show(address)}", text_of(error)
    # A long command from a stranger gets a protocol error rather than NOAUTH.
    if isinstance(error, exceptions.AuthenticationError) or "error: unauthenticated" in text:
        return StoreAccessDenied(
            f"{server} refused the credentials; check the user and password in the URL"
        )
    if "CERTIFICATE_VERIFY_FAILED" in text:
        return _untrusted(server, text, endpoint)
    if isinstance(error, exceptions.ResponseError):
        return _refusal(error, server, text)
    if isinstance(error, exceptions.BusyLoadingError):
        return StoreUnavailable(f"{server} is still loading its data")
    refused = "Connect call failed" in text or "refused" in text
    reason = "connection refused" if refused else text.rstrip(".")
    return StoreUnavailable(f"cannot reach {server} ({reason}); start it, or set ASYNCQUEUE_URL")


def _untrusted(server: str, text: str, endpoint: Endpoint) -> StoreAccessDenied:
    found = re.search(r"certificate verify failed: (.*?)\.?(?: \(_ssl\.c:\d+\)|$)", text)
    reason = found[1] if found else "certificate verify failed"
    if "mismatch" in reason:
        advice = "use a host name that the certificate has"
    elif "expired" in reason or "not yet valid" in reason:
        advice = "renew it, or check this machine's clock"
    elif any(name.startswith("ssl_ca_") and on for name, on in endpoint.dialer.settings.items()):
        advice = "check that the authority given is the one that signed it"
    else:
        advice = "add ?ssl_ca_certs=/path/to/ca.pem to the URL"
    return StoreAccessDenied(
        f"the certificate of {server} isn't trusted, or is for another name ({reason}); {advice}"
    )


def _refusal(error: exceptions.ResponseError, server: str, text: str) -> AsyncQueueError:
    if text.startswith("QUEUEUSES"):
        return FeaturesChanged(f"this queue has just changed on {server}")
    if text.startswith(("QUEUEFORMAT", "STOREFORMAT")):
        what = "this queue" if text.startswith("QUEUE") else "its queues"
        found = text.split()[1].partition("-")[0]
        if found.isdecimal() and int(found) <= FORMAT:
            return EarlierFormat(f"{server} hasn't migrated {what} yet; run: asyncqueue migrate")
        return IncompatibleStore(
            f"{server} holds {what} in format {found}, and this release of "
            f"asyncqueue knows format {FORMAT}; upgrade asyncqueue"
        )
    if isinstance(error, exceptions.ClusterCrossSlotError) or "CROSSSLOT" in text:
        return DifferentSlots(f"{server} can't reach the keys of two queues in one script")
    if isinstance(error, exceptions.OutOfMemoryError) or text.startswith("OOM"):
        return StoreFull(
            f"{server} is over its maxmemory; let workers drain it, or raise the limit"
        )
    if isinstance(error, exceptions.NoPermissionError) or any(word in text for word in _DENIED):
        return StoreAccessDenied(f"{server} denied a right that asyncqueue needs: {text}")
    if is_demoted(error):
        return StoreUnavailable(f"{server} is a read-only replica")
    if isinstance(error, _PASSING_KINDS) or any(word in text for word in _PASSING):
        return StoreUnavailable(f"{server} can't serve this queue just now ({text})")
    if "unexpected symbol near '#'" in text:
        return IncompatibleStore(f"{server} is too old; asyncqueue needs Redis 7.0, or Valkey")
    if "DB index is out of range" in text or "not allowed in cluster mode" in text:
        return ConfigurationError(f"{server} has no database with the URL's number")
    if "cluster support disabled" in text:
        return ConfigurationError(f"{server} is not part of a cluster; use redis://")
    if "No such master" in text or "unknown command 'SENTINEL'" in text:
        return ConfigurationError(f"{server} is no sentinel for the service in the URL")
    if "unknown command 'EVAL" in text:
        return ConfigurationError(
            f"{server} runs no scripts; if it is a sentinel, use redis+sentinel://"
        )
    return StoreError(f"{server} answered with an error: {text}")
