"""Sending a signature. A canvas becomes a plan, which is JSON data that a workflow carries out.

A plan is a task's `Message`, `{"chain": plans}` or `{"group": plans}`. A chord is a chain that
begins with a group. Every task gets its id here, so that the caller has its result at once.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from asyncqueue import Call, run_sync
from asyncqueue.celery import jobs, sending
from asyncqueue.celery.current import CeleryApp
from asyncqueue.celery.exceptions import unsupported
from asyncqueue.celery.result import AsyncResult, GroupResult, Result
from asyncqueue.celery.sending import Message, listed

CANVAS = "celery.canvas"
Sig = Mapping[str, Any]
"""A signature, or the dict that it becomes in JSON."""
Plan = Any

_PARTS = ("tasks", "header", "body")
_CALLBACKS = ("link", "link_error")
_MOST_STEPS = 9000
"""A workflow's history holds 10,000 entries. A group of plain tasks takes only one."""


def parts(compound: Sig) -> list[Sig]:
    kwargs = compound["kwargs"]
    return list(kwargs["tasks"]) if "tasks" in kwargs else parts(kwargs["header"])


def steps(compound: Sig) -> list[Sig]:
    """The steps of a chain or a chord, with its arguments and options handed on to them."""
    kwargs, options = compound["kwargs"], dict(compound["options"])
    is_chord = compound["subtask_type"] == "chord"
    if is_chord and not kwargs["body"]:
        raise TypeError("this chord has no body; write chord(header, body) or chord(header)(body)")
    found = [kwargs["header"], kwargs["body"]] if is_chord else list(kwargs["tasks"])
    if not found:
        return []
    errbacks = {"link_error": options.pop("link_error", None)}
    last = {name: options.pop(name, None) for name in ("link", "task_id")}
    found[0] = _given(found[0], options, compound)
    found[-1] = _given(found[-1], last | (options if is_chord else {}))
    # An errback isn't for a group that something follows: the step after it hears of its failure.
    return [
        _given(step, errbacks) if step is found[-1] or step["subtask_type"] != "group" else step
        for step in found
    ]


def members(group: Sig) -> Iterator[Sig]:
    """A group's members, with its arguments and options. A group inside it adds its own members."""
    options = {name: value for name, value in group["options"].items() if name != "task_id"}
    if options.get("link"):
        raise unsupported("link on a group", "use a chord")
    for part in parts(group):
        member = _given(part, options, group)
        yield from members(member) if member["subtask_type"] == "group" else [member]


def _given(part: Sig, options: Mapping[str, Any], caller: Sig | None = None) -> Sig:
    given = {**part, "options": dict(part["options"])}
    for name, value in options.items():
        if value is not None and name in _CALLBACKS:
            given["options"][name] = listed(part["options"].get(name)) + listed(value)
        elif value is not None:
            given["options"][name] = value
    if caller is not None and not part["immutable"]:
        kwargs = {name: value for name, value in caller["kwargs"].items() if name not in _PARTS}
        given["args"], given["kwargs"] = [*caller["args"], *part["args"]], part["kwargs"] | kwargs
    return given


class _Planner:
    def __init__(self, app: CeleryApp, whole: Sig) -> None:
        self._app, self._whole = app, whole
        self.messages: list[Message] = []
        self.chosen_ids: list[str] = []

    def plan(self, sig: Sig, parent: Result | None = None) -> tuple[Plan, Result]:
        if not sig["subtask_type"]:
            return self._task(sig, parent)
        found = list(members(sig)) if sig["subtask_type"] == "group" else steps(sig)
        if sig["subtask_type"] == "group" or not found:
            planned = [self.plan(member, parent) for member in found]
            id = sig["options"].get("task_id") or sending.uuid()
            for index, (member, _) in enumerate(planned):
                for last in ends(member, -1):
                    last["request"] |= {"group": id, "group_index": index}
            results = GroupResult(id, [result for _, result in planned])
            results.parent = parent
            return {"group": [member for member, _ in planned]}, results
        chain: list[Plan] = []
        for step in found:
            made, parent = self.plan(step, parent)
            chain += made.get("chain", [made])
        assert parent is not None
        return {"chain": chain}, parent

    def _task(self, sig: Sig, parent: Result | None) -> tuple[Plan, Result]:
        options = sig["options"]
        if sig is not self._whole and sig["task"] in self._app.tasks:
            self._app.tasks[sig["task"]].check_canvas()
        made = sending.message(self._app, sig["task"], sig["args"], sig["kwargs"], options)
        self.messages.append(made)
        if options.get("task_id"):
            self.chosen_ids.append(made["id"])
        if sig["immutable"]:
            made["immutable"] = True
        result: AsyncResult[Any] = AsyncResult(made["id"], app=self._app, queue=made["queue"])
        result.parent, result.ignored = parent, made["request"].get("ignore_result", False)
        if links := listed(options.get("link")):
            made["link"] = [self.plan(link, result)[0] for link in links]
        return made, result


def ends(plan: Plan, end: int) -> Iterator[Message]:
    """The tasks with which a plan begins (0) or ends (-1)."""
    if "task" in plan:
        yield plan
    else:
        for part in plan["group"] if "group" in plan else [plan["chain"][end]]:
            yield from ends(part, end)


def is_plain(plan: Plan) -> bool:
    return "task" in plan and "link" not in plan


def _count_steps(plan: Plan) -> int:
    if "group" in plan:
        return 1 + sum(_count_steps(each) for each in plan["group"] if not is_plain(each))
    return ("task" in plan) + sum(map(_count_steps, plan.get("chain") or plan.get("link", ())))


def send(app: CeleryApp, sig: Sig) -> Any:
    """Add the jobs that carry out a signature, and return its result."""
    native, planner = app.asyncqueue, _Planner(app, sig)
    plan, result = planner.plan(sig)
    now = datetime.now(UTC)
    for first in ends(plan, 0):
        sending.start_clock(first, now)
    # A group that nothing follows needs no workflow of its own.
    calls = [_call(app, each) for each in plan.get("group", [plan])]
    if planner.chosen_ids:
        run_sync(jobs.free_ids(native, planner.chosen_ids))
    native.enqueue_many_sync(calls)
    for each in planner.messages:
        sending.announce(each)
    return result


def _call(app: CeleryApp, plan: Plan) -> Call[Any]:
    if is_plain(plan):
        return sending.as_call(app.asyncqueue, plan, native=app.is_native(plan["task"]))
    if _count_steps(plan) > _MOST_STEPS:
        raise unsupported(
            f"a canvas of over {_MOST_STEPS:,} chained steps", "split it into several"
        )
    # The first task's queue has a worker, which the default queue may lack.
    queue = next((first["queue"] for first in ends(plan, 0)), None)
    queue = queue or next((last["queue"] for last in ends(plan, -1)), None)
    # As text, since a workflow examines each value inside its arguments whenever it resumes.
    return app.asyncqueue.call(
        CANVAS, {"plan": json.dumps(plan)}, queue=queue, priority=jobs.URGENT
    )
