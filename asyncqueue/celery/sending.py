"""From a call of one task, with Celery's options, to the data that makes its job."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from fnmatch import fnmatchcase
from pkgutil import resolve_name
from typing import Any, NotRequired
from uuid import uuid4

from typing_extensions import TypedDict

from asyncqueue import App, Call
from asyncqueue.celery import signals
from asyncqueue.celery.current import CeleryApp
from asyncqueue.celery.exceptions import unsupported
from asyncqueue.celery.request import in_worker
from asyncqueue.celery.serialization import pack, unpack

_OPTIONS = {"countdown", "eta", "expires", "priority", "queue", "task_id", "headers"}
_OPTIONS |= {"link", "link_error", "ignore_result", "retries"}
_MEANINGLESS = {"retry", "retry_policy", "compression", "shadow", "argsrepr", "kwargsrepr"}
_MEANINGLESS |= {"add_to_parent", "delivery_mode"}
_INSTEAD = {
    "serializer": "pass ids and JSON data, since nothing is ever unpickled",
    "exchange": "use queue=",
    "routing_key": "use queue=",
    "time_limit": "give it to the task's decorator",
    "soft_time_limit": "give it to the task's decorator",
}
_PRIORITY_STEP = 3
"""On Redis, Celery has four priorities: 0 to 2, which runs first, 3 to 5, 6 to 8, and 9."""


class Message(TypedDict):
    """One call of one task. Its values are packed."""

    task: str
    id: str
    args: list[Any]
    kwargs: Any
    queue: str
    request: dict[str, Any]
    """The fields of the task's `request` that the caller decides."""
    countdown: NotRequired[float]
    expires_in: NotRequired[float]
    """Seconds, like `countdown`, from the moment when the task is sent."""
    immutable: NotRequired[bool]
    link: NotRequired[list[Any]]
    """The plans that follow this task."""


def uuid() -> str:
    return str(uuid4())


def check_options(options: Mapping[str, Any], where: str) -> None:
    for name in options.keys() - _OPTIONS - _MEANINGLESS:
        if options[name] is not None and (name, options[name]) != ("serializer", "json"):
            raise unsupported(f"{name}= in {where}", _INSTEAD.get(name, "remove it"))


def listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def options_for(
    app: CeleryApp,
    name: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    given: Mapping[str, Any],
) -> dict[str, Any]:
    """The call's options come first, then the task's own, then the route's."""
    options = {key: value for key, value in given.items() if value is not None}
    queue = app.conf.task_default_queue
    if (task := app.tasks.get(name)) is not None:
        options = task.call_options() | options
        if task.ignore_result and not options["ignore_result"]:
            raise unsupported(f"ignore_result=False in a call of {name}", "give it to the task")
    elif app.is_native(name):
        queue = app.asyncqueue.tasks[name].queue
    options = {"queue": queue} | _route(app, name, args, kwargs, options) | options
    check_options(options, f"a call of {name}")
    return options


def message(
    app: CeleryApp,
    name: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    given: Mapping[str, Any],
) -> Message:
    options = options_for(app, name, args, kwargs, given)
    request: dict[str, Any] = {}
    made = Message(
        task=name,
        id=str(options.get("task_id") or uuid4()),
        args=pack(args),
        kwargs=pack(kwargs),
        queue=options["queue"],
        request=request,
    )
    for key in ("priority", "ignore_result", "retries"):
        if options.get(key) is not None:
            request[key] = options[key]
    if options.get("countdown"):
        made["countdown"] = options["countdown"]
    elif eta := options.get("eta"):
        request["eta"] = moment(eta).isoformat()
    if isinstance(expires := options.get("expires"), int | float):
        made["expires_in"] = expires
    elif expires:
        request["expires"] = moment(expires).isoformat()
    if errbacks := listed(options.get("link_error")):
        request["errbacks"] = pack(errbacks)
    if parent := in_worker():
        request |= {"parent_id": parent.request.id, "root_id": parent.request.root_id}
    headers = dict(options.get("headers") or {})
    if signals.before_task_publish.receivers:
        headers = _before_publish(made, headers)
    if headers:
        request["headers"] = pack(headers)
    return made


def _before_publish(made: Message, headers: dict[str, Any]) -> dict[str, Any]:
    """Send the signal, whose receivers may change the arguments and the headers in place."""
    own, details = {"id": made["id"], "task": made["task"]}, _details(made)
    headers = headers | own
    properties: dict[str, Any] = {}
    signals.before_task_publish.send(
        made["task"],
        headers=headers,
        properties=properties,
        declare=[],
        retry_policy=None,
        **details,
    )
    for name in properties:
        raise unsupported(f"setting {name} in before_task_publish", "give it to the call")
    made["args"], made["kwargs"] = pack(details["body"][:2])
    return {key: value for key, value in headers.items() if key not in own}


def announce(sent: Message) -> None:
    if signals.after_task_publish.receivers:
        headers = {"id": sent["id"], "task": sent["task"]}
        headers |= unpack(sent["request"].get("headers", {}))
        signals.after_task_publish.send(sent["task"], headers=headers, **_details(sent))


def _details(sent: Message) -> dict[str, Any]:
    body: tuple[Any, ...] = tuple(unpack(sent["args"])), unpack(sent["kwargs"]), {}
    return {"body": body, "exchange": "", "routing_key": sent["queue"]}


def moment(value: datetime | str) -> datetime:
    """A time without a zone is in UTC."""
    value = datetime.fromisoformat(value) if isinstance(value, str) else value
    return value if value.tzinfo else value.replace(tzinfo=UTC)


def start_clock(sent: Message, now: datetime) -> None:
    """Turn the spans that count from the sending into times."""
    if (seconds := sent.pop("countdown", None)) is not None:
        sent["request"]["eta"] = (now + timedelta(seconds=seconds)).isoformat()
    if (seconds := sent.pop("expires_in", None)) is not None:
        sent["request"]["expires"] = (now + timedelta(seconds=seconds)).isoformat()


def as_call(app: App, sent: Message, *, native: bool) -> Call[Any]:
    """With `native`, the task has left Celery's API, and takes its arguments as they are."""
    request = sent["request"]
    options: dict[str, Any] = {"id": sent["id"], "queue": sent["queue"]}
    if priority := request.get("priority"):
        options["priority"] = -(max(0, min(int(priority), 9)) // _PRIORITY_STEP)
    if "eta" in request:
        options["at"] = moment(request["eta"])
    if native:
        for name in request.keys() & {"errbacks", "expires", "headers"}:
            raise unsupported(f"{name} for the native task {sent['task']}", "use its options()")
        task = app.tasks[sent["task"]].options(**options)
        return task.call(*unpack(sent["args"]), **unpack(sent["kwargs"]))
    arguments = {"args": sent["args"], "kwargs": sent["kwargs"]}
    return app.call(sent["task"], arguments | {"request": request}, **options)


def _route(
    app: CeleryApp,
    name: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: dict[str, Any],
) -> dict[str, Any]:
    """The options that the first matching entry of `task_routes` gives."""
    for router in listed(app.conf.task_routes):
        router = resolve_name(router) if isinstance(router, str) else router
        if callable(router):
            found = router(name, args, kwargs, options, task=app.tasks.get(name))
        else:
            routes = dict(router)
            matches = (each for pattern, each in routes.items() if _matches(pattern, name))
            found = routes.get(name) or next(matches, None)
        if found is not None:
            return {"queue": found} if isinstance(found, str) else dict(found)
    return {}


def check_routes(routes: object) -> None:
    for router in listed(routes):
        if not isinstance(router, str) and not callable(router):
            for found in dict(router).values():
                check_options({} if isinstance(found, str) else found, "task_routes")


def _matches(pattern: str | re.Pattern[str], name: str) -> bool:
    return fnmatchcase(name, pattern) if isinstance(pattern, str) else bool(pattern.match(name))
