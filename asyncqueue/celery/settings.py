"""`app.conf`. Each of Celery's settings is honoured, is without meaning here, or is refused."""

from __future__ import annotations

import os
import pkgutil
from collections.abc import Iterator, Mapping, MutableMapping
from copy import copy
from datetime import timedelta
from fnmatch import fnmatch
from typing import Any

from asyncqueue.celery.exceptions import ImproperlyConfigured, unsupported

_READ_ONCE: dict[str, Any] = {
    "broker_url": None,
    "result_backend": None,
    "result_expires": timedelta(days=1),
    "task_default_queue": "celery",
    "task_default_rate_limit": None,
    "task_reject_on_worker_lost": None,
    "task_soft_time_limit": None,
    "task_time_limit": None,
    "worker_pool": "prefork",
}
_HONOURED: dict[str, Any] = _READ_ONCE | {
    "beat_schedule": {},
    "broker_transport_options": {},
    "imports": (),
    "include": (),
    "task_acks_late": False,
    "task_always_eager": False,
    "task_default_priority": None,
    "task_eager_propagates": False,
    "task_ignore_result": False,
    "task_routes": None,
    "task_track_started": False,
    "timezone": None,
    "worker_concurrency": None,
}
_JSON = "pass ids and JSON data, since nothing is ever unpickled"
_QUEUES = "name queues in task_routes, and serve them with -Q"
_ONLY: dict[str, tuple[tuple[object, ...], str]] = {
    "beat_scheduler": (
        ("celery.beat:PersistentScheduler", "celery.beat.PersistentScheduler"),
        "use beat_schedule, or app.asyncqueue.schedule() at run time",
    ),
    "broker_use_ssl": ((False, None), "use a rediss:// URL, with its options in the query"),
    "enable_utc": ((True,), "set timezone"),
    "result_serializer": (("json",), _JSON),
    "task_acks_on_failure_or_timeout": ((True,), "use autoretry_for"),
    "task_allow_error_cb_on_chord_header": ((False,), "give the header's tasks link_error"),
    "task_annotations": ((None,), "give the options to each task, or to a base class"),
    "task_create_missing_queues": ((True,), _QUEUES),
    "task_inherit_parent_priority": ((False,), "pass priority="),
    "task_queues": ((None,), _QUEUES),
    "task_serializer": (("json",), _JSON),
    "task_store_eager_result": ((False,), "read the result that the call returns"),
    "task_store_errors_even_if_ignored": ((False,), "read the failed job, which is always kept"),
    "worker_disable_rate_limits": ((False,), "remove the tasks' rate_limit"),
    "worker_max_memory_per_child": ((None,), "use a native task with max_memory="),
    "worker_max_tasks_per_child": ((None,), "run the worker with --processes 1 --max-tasks N"),
    "worker_pool": (("prefork", "threads"), "use prefork, threads or a native async task"),
}
"""The values that behave as under Celery, its default first, and what to do about any other."""
_MEANINGLESS = """
    *accept_content *_compression event_* redis_* result_backend_* result_cache_max result_chord_*
    result_extended result_persistent beat_max_loop_interval beat_schedule_filename beat_sync_every
    broker_channel_error_retry broker_connection_* broker_heartbeat* broker_pool_* task_protocol
    task_default_delivery_mode task_default_exchange* task_default_routing_key task_publish_retry*
    task_queue_max_priority task_remote_tracebacks task_send_sent_event worker_*log_*
    worker_cancel_long_running_tasks_on_connection_loss worker_enable_remote_control
    worker_hijack_root_logger worker_lost_wait worker_pool_restarts worker_proc_alive_timeout
    worker_redirect_stdouts* worker_send_task_events worker_state_db worker_timer_precision
    worker_*prefetch*
"""
_FAMILIES = ("task_", "worker_", "beat_", "broker_", "result_", "security_", "control_")
_CONNECTION_OPTIONS = "visibility_timeout", "socket_", "max_", "interval_", "health_", "retry_"
_IN_ENVIRONMENT = "broker_url", "result_backend"
_BACKENDS = "redis", "rpc", "cache", "memory", "sqlite", "postgres", "mysql", "mariadb", "mssql"
"""Celery's backends that only its own API reads, and the stores that a broker_url may name."""
_OLD_NAMES = {"task_result_expires": "result_expires", "send_events": "worker_send_task_events"}
_OLD_NAMES |= {"eager_propagates_exceptions": "task_eager_propagates"}


class Settings(MutableMapping[str, Any]):
    """Read and set by attribute or by key. What the program sets wins over its config object."""

    _changes: dict[str, Any]
    _loaded: dict[str, Any] | None
    _source: tuple[object, str | None]
    _fixed: bool

    def __init__(self) -> None:
        source: object = os.environ.get("CELERY_CONFIG_MODULE") or {}
        vars(self).update(_changes={}, _source=(source, None), _loaded=None, _fixed=False)

    def __getitem__(self, name: str) -> Any:
        name, loaded = _modern(name), self._load()
        if name in _IN_ENVIRONMENT and (url := os.environ.get(f"CELERY_{name.upper()}")):
            return url
        return self._changes[name] if name in self._changes else loaded[name]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"there is no setting {name!r}") from None

    def __setitem__(self, name: str, value: Any) -> None:
        name = _modern(name)
        _check(name, value)
        if self._fixed and name in _READ_ONCE and value != self[name]:
            raise ImproperlyConfigured(f"set {name} before the app's first use, which reads it")
        self._changes[name] = value

    __setattr__ = __setitem__

    def __delitem__(self, name: str) -> None:
        del self._changes[_modern(name)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._load() | self._changes)

    def __len__(self) -> int:
        return len(self._load() | self._changes)

    def read_from(self, source: object, namespace: str | None) -> None:
        """The source is read on first use, as Django's settings may not be ready before."""
        if self._fixed:
            raise ImproperlyConfigured("call config_from_object() before the app's first use")
        vars(self).update(_source=(source, namespace), _loaded=None)

    def fix(self) -> None:
        """From now on, refuse changes that would come too late to have an effect."""
        for name in _IN_ENVIRONMENT:
            _check(name, self[name])
        vars(self).update(_fixed=True)

    def ignored(self) -> list[str]:
        """The settings that the program has, and that mean nothing here."""
        options = self["broker_transport_options"] or {}
        return [
            *(name for name in self if _is_meaningless(name) and self[name] is not None),
            *(f"broker_transport_options.{name}" for name in options),
        ]

    def _load(self) -> dict[str, Any]:
        if self._loaded is None:
            found = _read(*self._source)
            for name, value in found.items():
                _check(name, value)
            defaults = {name: values[0] for name, (values, _) in _ONLY.items()}
            defaults |= {name: copy(value) for name, value in _HONOURED.items()}
            vars(self).update(_loaded=defaults | found)
        assert self._loaded is not None
        return self._loaded


def _read(source: object, namespace: str | None) -> dict[str, Any]:
    if isinstance(source, str):
        source = pkgutil.resolve_name(source)
    prefix = f"{namespace}_".lower() if namespace else ""
    found: dict[str, Any] = {}
    for name in source if isinstance(source, Mapping) else dir(source):
        lower = name.lower()
        own = lower.startswith(prefix) and (prefix or name.islower())
        if own or lower.startswith(("celery", "broker_")) or lower == "time_zone":
            value = source[name] if isinstance(source, Mapping) else getattr(source, name)
            if own:
                found[_modern(lower.removeprefix(prefix), renamed=bool(prefix))] = value
            else:
                found.setdefault(_modern(name), value)
    return {name: value for name, value in found.items() if not name.startswith("_")}


def _modern(name: str, *, renamed: bool = False) -> str:
    """Today's name for a setting that is spelled as in Celery 3, such as CELERY_ALWAYS_EAGER."""
    if name.islower() and not renamed:
        return name
    name = name.lower().replace("celerybeat_", "beat_")
    short = name.removeprefix("celery_").removeprefix("celeryd_")
    for each in (_OLD_NAMES.get(short, short), f"task_{short}", f"worker_{short}"):
        if each in _HONOURED or each in _ONLY or _is_meaningless(each):
            return each
    return f"worker_{short}" if name.startswith("celeryd_") else short


def _is_meaningless(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in _MEANINGLESS.split())


def _check(name: str, value: Any) -> None:
    if name in _ONLY:
        allowed, instead = _ONLY[name]
        if value not in allowed:
            shown = f"={value!r}" if isinstance(value, str | int) else ""
            raise unsupported(f"the setting {name}{shown}", instead)
    elif name == "broker_url" and value and str(value).startswith(("amqp", "pyamqp", "sqs")):
        raise unsupported(f"a broker_url of {value.partition(':')[0]}://", "use Redis or SQL")
    elif name == "result_backend" and value and not str(value).startswith(_BACKENDS):
        instead = "set it to the broker's URL, since results stay with their jobs"
        raise unsupported(f"the result_backend {str(value).partition(':')[0]}", instead)
    elif name == "broker_transport_options":
        for option in value or ():
            if not option.startswith(_CONNECTION_OPTIONS):
                instead = "set ASYNCQUEUE_PREFIX" if option == "global_keyprefix" else "remove it"
                raise unsupported(f"{option} in {name}", instead)
    elif name.startswith(_FAMILIES) and name not in _HONOURED and not _is_meaningless(name):
        raise unsupported(f"the setting {name}", "remove it")
