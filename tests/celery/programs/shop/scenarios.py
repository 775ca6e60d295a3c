"""What a client of the program observes. `python -m shop.scenarios [NAME...]` reports it."""

import json
import re
import statistics
import sys
import time
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from uuid import UUID

from celery import chain, chord, group, signature
from celery.result import AsyncResult

from shop import tasks as t
from shop.celery import app
from shop.events import events, record, until

SCENARIOS = {}
ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def raised(call, *args, **kwargs):
    try:
        return call(*args, **kwargs)
    except Exception as error:
        return ["raised", type(error).__name__]


def get(result, **options):
    try:
        return result.get(timeout=30, **options)
    except Exception as error:
        return ["raised", ID.sub("ID", repr(error))]


def end(result):
    """The state in which a task ends, as a process that has only its id sees it."""
    result = AsyncResult(result.id)
    until(result.ready)
    return [result.state, ID.sub("ID", repr(result.info))]


def kind(result):
    return [end(result)[0], type(AsyncResult(result.id).result).__name__]


def lineage(result):
    """The endings of a canvas's steps, last first."""
    if result is None:
        return []
    own = [*map(lineage, result)] if hasattr(result, "results") else end(result)
    return [own, *lineage(result.parent)]


# Calls and results


@scenario
def a_value():
    result = t.add.delay(2, y=3)
    flags = [get(result), result.ready(), result.successful(), result.failed()]
    return (
        flags,
        result.state,
        result.status,
        result.info,
        result.traceback,
        t.add.name,
        t.add(1, 1),
    )


@scenario
def an_error_is_not_retried():
    result = t.fail.delay(log="once")
    caught = [get(result), repr(get(result, propagate=False)), isinstance(result.info, t.Declined)]
    return caught, end(result), result.failed(), "no funds" in result.traceback, events("once")


@scenario
def json_types():
    moment = datetime(2030, 1, 2, 3, 4, 5, 6)  # noqa: DTZ001
    values = [
        (1, (2, 3.0)),
        {1: "a", None: "b", 2.5: "c", False: "d"},
        [moment, moment.replace(tzinfo=UTC), date(2030, 1, 2), moment.time()],
        [Decimal("1.10"), UUID(int=7), b"text", b"\xff", 2**70, float("inf"), "é\0"],
        {"__celery__": "state", "value": (1,)},
    ]
    return [[get(t.describe.delay(each)), repr(get(t.echo.delay(each)))] for each in values]


@scenario
def what_json_lacks():
    sent = [raised(t.echo.delay, each) for each in ({1}, timedelta(1), object(), {(1, 2): 3})]
    return sent, kind(t.unstorable.delay())


@scenario
def wrong_arguments():
    sent = [raised(t.add.delay, 1), raised(t.add.delay, 1, 2, z=3), raised(t.add.apply_async, 5)]
    return sent, kind(app.send_task("shop.tasks.add", [1]))


@scenario
def by_name():
    calls = app.send_task("types", [1]), signature("shop.tasks.add", args=(1,)).delay(2)
    return [*map(get, calls)], raised(lambda: app.tasks["nothing"])


@scenario
def an_unknown_id():
    result = app.AsyncResult("unknown")
    return result.state, result.info, result.ready(), raised(result.get, timeout=0.05)


@scenario
def an_id_is_used_again():
    first = get(t.note.apply_async([1], {"log": "again"}, task_id="again"))
    t.note.apply_async([2], {"log": "again"}, task_id="again")
    return first, events("again", 2)


@scenario
def forgetting():
    result = t.add.delay(1, 1)
    get(result)
    result.forget()
    return AsyncResult(result.id).state


@scenario
def the_request():
    sent = t.introspect.apply_async((1,), task_id="seen", headers={"tenant": {"id": 7}})
    child = get(t.spawn.apply_async(task_id="spawner", headers={"tenant": 1}))
    first, second = (t.introspect.si().set(task_id=id) for id in ("first", "second"))
    in_group = get(group(t.introspect.s().set(task_id="member"), t.add.s(1, 1))())
    return get(sent), get(AsyncResult(child)), get((first | second)()), in_group, t.introspect(1)


@scenario
def waiting_inside_a_task():
    return kind(t.wait_inside.delay())


@scenario
def routes():
    plain = [get(task.delay()) for task in (t.where, t.routed, t.matched, t.queued, t.overruling)]
    given = t.where.apply_async(queue="other"), t.routed.apply_async(queue="celery")
    return plain, [*map(get, given)], get(t.where.delay("away")), get(app.send_task("routed.one"))


@scenario
def countdown_and_eta():
    began, eta = time.time(), datetime.now(UTC) + timedelta(seconds=0.4)
    results = [
        t.clock.apply_async(countdown=0.4),
        t.clock.apply_async(eta=eta),
        (t.clock.si().set(countdown=0.2) | t.clock.si().set(countdown=0.2))(),
    ]
    return [get(result) - began >= 0.39 for result in results]


@scenario
def expiry():
    late = t.hooked.apply_async(["x"], countdown=0.3, expires=0.1)
    past = t.add.apply_async((1, 1), expires=datetime.now(UTC) - timedelta(hours=1))
    return kind(late), kind(past), events(late.id, 1), get(t.add.apply_async((1, 1), expires=60))


@scenario
def priorities():
    gates = [t.gate.delay(name) for name in ("left", "right")]
    events("left", 1), events("right", 1)
    order = (9, 5, None, 3, 2, 7, 0)
    results = [t.note.apply_async([n], {"log": "order"}, priority=n) for n in order]
    record("left-open")
    [*map(get, results)]
    record("right-open")
    return events("order"), [*map(get, gates)]


@scenario
def started_and_progress():
    started, reporting = t.gate.delay("started"), t.progress.delay("progress", 5000)
    until(lambda: started.state == "STARTED" and reporting.state == "PROGRESS")
    seen = sorted(started.info), reporting.info, reporting.ready()
    record("started-open"), record("progress-open")
    return seen, end(started), end(reporting)


@scenario
def a_state_of_its_own():
    own = t.ends_in.delay("PARKED", {"why": "stock"})
    failure = {"exc_type": "ValueError", "exc_message": ["bad"], "exc_module": "builtins"}
    until(lambda: own.state == "PARKED")
    return get(t.ends_in.delay("FAILURE", failure)), own.info, own.ready()


@scenario
def ignored_results():
    results = t.quiet.delay("quiet"), t.quiet.delay("quiet", error=True)
    chained = get((t.quiet.s("quiet") | t.add.s(1))())
    events("quiet", 3)
    return chained, [[get(result), AsyncResult(result.id).state] for result in results]


@scenario
def revoking_a_waiting_task():
    result = t.hooked.apply_async(["x"], countdown=1)
    result.revoke()
    return kind(result), events(result.id, 1)


@scenario
def revoking_a_running_task():
    spared, killed = t.gate.delay("spared"), t.gate.delay("killed")
    events("spared", 1), events("killed", 1)
    spared.revoke()
    killed.revoke(terminate=True)
    ending = kind(killed)
    record("spared-open")
    return ending, until(lambda: AsyncResult(spared.id).state == "SUCCESS")


@scenario
def a_revoked_task_is_not_retried():
    result = t.retry_after_gate.delay("no-retry")
    events("no-retry", 1)
    result.revoke()
    later = t.add.apply_async((1, 1), countdown=60)
    later.revoke()
    end(later)  # the worker has now heard of both
    record("no-retry-open")
    # Celery's state may end as RETRY or as REVOKED, whichever of its processes writes last.
    return events("no-retry-revoked", 1), events("no-retry")


# Tasks


@scenario
def retries():
    results = {
        "succeeds": t.flaky.delay("succeeds", succeed_at=2),
        "exhausted": t.flaky.delay("exhausted"),
        "more": t.flaky.delay("more", max_retries=4),
        "none": t.flaky.delay("none", max_retries=0),
    }
    without_cause = kind(t.flaky.delay("causeless", cause=False))
    return {log: [end(result), events(log)] for log, result in results.items()}, without_cause


@scenario
def the_state_between_retries():
    result = t.flaky.delay("between", countdown=600)
    until(lambda: result.state == "RETRY")
    return repr(result.info), result.ready()


@scenario
def retries_of_other_kinds():
    t.swallowing.delay("swallowed")
    return get(t.shrinking.delay([1, 2])), events("swallowed", 2), raised(t.flaky, "direct")


@scenario
def a_retry_gets_arguments_that_were_changed_in_place():
    return get(t.consuming.delay([1, 2, 3]))


@scenario
def several_retries_of_one_run():
    t.each_again.delay(["a", "b", "c"])
    return sorted(events("each", 7))


@scenario
def an_eager_retry_that_is_not_raised():
    return t.swallowing.apply(["eagerly-swallowed"]).state, events("eagerly-swallowed")


@scenario
def automatic_retries():
    results = {error: t.automatic.delay(error, error) for error in ("key", "index", "value")}
    return {log: [end(result), events(log)] for log, result in results.items()}


@scenario
def backoff():
    return end(t.backing.delay()), events("backoff")


@scenario
def the_order_of_hooks():
    counts = {"succeed": 6, "fail": 7, "retry": 12, "ignore": 3, "reject": 5}
    results = {way: t.hooked.apply_async([way], link_error=t.errback.s()) for way in counts}
    seen = {way: events(result.id, counts[way]) for way, result in results.items()}
    seen["retry"].sort(key=str)  # Celery's retry may begin before the run that asked for it ends
    return seen, results["ignore"].state, kind(results["reject"])


@scenario
def a_rejected_task_is_requeued():
    return get(t.rejects_once.delay()), events("rejects")


@scenario
def a_base_class_that_wraps_the_call():
    return get(t.wrapped.delay()), t.wrapped()


@scenario
def publishing_signals():
    result = t.stamped.delay()
    return get(result), events(result.id)


@scenario
def worker_signals():
    return get(t.process.delay()), events("worker", 4)[:4]


@scenario
def rate_limit():
    starts = sorted(map(get, [t.limited.delay() for _ in range(6)]))
    return starts[-1] - starts[0] > 0.75


@scenario
def soft_time_limit():
    caught, uncaught = t.soft.delay(True), t.soft.delay(False)
    return get(caught), kind(uncaught)


@scenario
def hard_time_limit():
    result = t.hard.apply_async(["hard"], link_error=t.errback.s())
    # Celery sometimes calls the errback a second time, when it notices that the child has gone.
    return end(result), events("hard"), events(result.id, 1)[0]


@scenario
def a_process_dies():
    results = {task.name: task.delay(task.name) for task in (t.dies, t.dies_late, t.requeued)}
    return {log: [kind(result), events(log)] for log, result in results.items()}


# Canvases


@scenario
def signatures():
    partial = t.add.s(1).set(countdown=5)
    shown = dict(partial.clone((2,))), dict(t.add.si(1, 2).clone((3,))), partial(4)
    passed = [t.add.s(1), t.add.s(1) | t.add.s(2)]
    return shown, [get(AsyncResult(get(t.call_back.delay(each)))) for each in passed]


@scenario
def chains():
    return [
        lineage((t.add.s(1, 2) | t.add.s(3) | t.echo.s("x", k=1))()),
        get(chain(t.add.s(1), t.add.si(5, 5), t.add.s(1)).delay(2)),
        get(chain(t.add.s(n, n) if n == 1 else t.add.s(n) for n in (1, 2, 3)).apply_async()),
        get(chain(chain(t.add.s(1, 1), t.add.s(1)), chain(t.add.s(1), t.add.s(1)))()),
        get(chain(t.echo.s(), t.echo.s()).delay(1, k=2)),
        get(chain(t.add.s(1, 1))()),
        (t.add.s(1, 1) | t.add.s(1)).apply_async(task_id="last").id,
    ]


@scenario
def groups():
    result = group(t.add.s(n, n) for n in range(5))()
    return [
        [get(result), len(result), result.ready(), result.successful(), result.completed_count()],
        get(group(t.add.s(1), t.add.si(2, 2)).delay(10)),
        get(group(t.add.s(1, 1) | t.add.s(1), t.add.s(5, 5))()),
        get(group(group(t.add.s(1, 1), t.add.s(2, 2)), t.add.s(3, 3))()),
        get(group([])()),
        get(group([t.add.s(1, 1)])()),
    ]


@scenario
def chords():
    pair = [t.add.s(1, 1), t.add.s(2, 2)]
    return [
        lineage(chord(pair)(t.echo.s("x"))),
        get(chord(pair, t.add.si(7, 7)).delay()),
        get(chord([t.add.s(1), t.add.s(2)], t.echo.s()).delay(10)),
        get((group(pair) | t.echo.s())()),
        get(chord([])(t.echo.s())),
        get(chord([t.add.s(1, 1)])(t.echo.s())),
        get(chord([t.flaky.s("in-chord", succeed_at=1), t.add.s(1, 1)])(t.echo.s())),
    ]


@scenario
def nested_canvases():
    def fan():
        return group(t.add.s(1), t.add.s(2))

    def inner():
        return chord([t.add.si(1, 1), t.add.si(2, 2)], t.echo.s())

    canvases = [
        t.add.s(1, 1) | fan(),
        t.add.s(1, 1) | fan() | t.echo.s() | t.echo.s(),
        t.add.s(1, 1) | group(t.add.s(1) | t.add.s(1), t.add.s(5)) | t.echo.s(),
        chord([inner(), t.add.s(3, 3)], t.echo.s()),
        chord([t.add.s(1, 1), t.add.s(2, 2)], t.echo.s() | t.echo.s()),
        chord([t.add.s(1, 1), t.add.s(2, 2)], group(t.echo.s(1), t.echo.s(2))),
        chain(inner(), inner()),
        group(t.add.s(1, 1), t.add.s(2, 2)) | group(t.echo.s(1), t.echo.s(2)),
    ]
    return [get(canvas.delay()) for canvas in canvases]


@scenario
def groups_of_one():
    canvases = [
        group([t.add.s(1, 1)]) | t.echo.s(),
        t.add.s(1, 1) | group([t.add.s(1)]),
        t.add.s(1, 1) | group([t.add.s(1)]) | t.echo.s(),
        chain(t.add.s(1, 1), group([t.add.s(1)]), t.echo.s()),
        chain(group([t.add.s(1, 1)]), t.echo.s()),
        chord([t.add.s(1, 1), t.add.s(2, 2)], group([t.echo.s()])),
        t.add.s(1, 1) | group(t.add.s(n) for n in [1]) | t.echo.s(),
        group(t.add.s(n, n) for n in [1]) | t.echo.s(),
        chain(group(t.add.s(n, n) for n in [1]), t.echo.s()),
        group(t.add.s(1, 1), t.add.s(2, 2)) | group([t.echo.s()]),
        t.add.s(1, 1) | chord([t.add.s(1)], t.echo.s()),
        chord([t.add.s(1, 1)], t.echo.s()) | group([t.echo.s()]),
    ]
    return [get(canvas.delay()) for canvas in canvases]


@scenario
def empty_groups():
    canvases = [
        group([]) | t.echo.s(),
        t.add.s(1, 1) | group([]) | t.echo.s(),
        chain(t.add.s(1, 1), group([]), t.echo.s()),
        chain(t.add.s(1, 1), group([])),
        chain(t.add.s(1, 1), group(t.add.s(n) for n in []), t.echo.s()),
        t.add.s(1, 1) | t.add.s(1) | group([]) | t.echo.s(),
    ]
    return [get(canvas.delay()) for canvas in canvases]


@scenario
def a_chain_that_ends_in_a_group_inside_a_group():
    def member():
        return t.add.s(1, 1) | group(t.add.s(1), t.add.s(2))

    return get(group(member(), t.add.s(5, 5))()), get(chord([member(), t.add.s(5, 5)])(t.echo.s()))


@scenario
def options_of_a_canvas():
    canvases = [
        t.where.s() | t.where.s(),
        group(t.where.s(), t.where.s().set(queue="celery")),
        chord([t.where.s(), t.where.s().set(queue="celery")], t.where.s()),
        chord([t.where.s(), t.where.s()], t.where.s().set(queue="celery")),
        t.where.s().set(queue="celery") | t.where.s(),
    ]
    given = [lineage(canvas.apply_async(queue="other")) for canvas in canvases]
    return given, [lineage(canvas.clone().set(queue="other").delay()) for canvas in canvases]


@scenario
def links():
    t.add.apply_async((1, 2), link=[t.note.s("a", log="link"), t.note.si("b", log="link")])
    (t.add.s(1, 1) | t.add.s(5)).apply_async(link=t.note.s(log="link"))
    failed = t.fail.apply_async(link=t.note.s(log="link"), link_error=t.errback_by_id.s())
    return sorted(events("link", 3), key=str), events(failed.id, 1)


@scenario
def a_failure_in_a_chain():
    steps = t.add.s(1, 1) | t.fail.s() | t.note.s(log="unreached") | t.add.s(1)
    result = steps.on_error(t.errback.s(log="chain-error")).delay()
    return get(result), lineage(result), events("chain-error", 1), events("unreached")


@scenario
def a_group_is_revoked_and_forgotten():
    waiting = group(t.add.s(n, n).set(countdown=600) for n in range(2))()
    waiting.revoke()
    done = group(t.add.s(1, 1), t.add.s(2, 2))()
    get(done)
    done.forget()
    return [*map(kind, waiting.results)], [AsyncResult(each.id).state for each in done.results]


@scenario
def a_failure_in_a_group():
    result = group(t.add.s(1, 1), t.fail.s(), t.add.s(2, 2))()
    values = repr(get(result, propagate=False))
    return get(result), values, result.failed(), result.successful(), result.completed_count()


@scenario
def a_failure_in_a_header():
    body = t.note.s(log="no-body").on_error(t.errback.s(log="chord-error"))
    result = chord([t.add.s(1, 1), t.fail.s(), t.add.s(2, 2)])(body)
    seen = lineage(result)
    return seen, get(AsyncResult(result.id)), events("chord-error", 1), events("no-body")


@scenario
def what_a_failed_chord_raises():
    result = chord([t.add.s(1, 1), t.fail.s()])(t.echo.s())
    end(result)
    return get(result)


@scenario
def a_failure_in_a_body():
    result = chord([t.add.s(1, 1), t.add.s(2, 2)], t.fail.s()).on_error(t.errback.s()).delay()
    return get(result), lineage(result), events(result.id, 1)


@scenario
def a_failure_in_a_chain_in_a_header():
    result = chord([t.fail.s() | t.add.s(1), t.add.s(2, 2)])(t.echo.s())
    return lineage(result)


@scenario
def a_failure_in_a_chord_in_a_header():
    """The inner header's failure would leave Celery's outer chord pending for ever."""
    inner = chord([t.add.s(1, 1), t.add.s(1, 1)], t.fail.s())
    return lineage(chord([inner, t.add.s(2, 2)])(t.echo.s()))


@scenario
def a_failure_in_a_chord_in_a_chain():
    steps = t.add.s(1, 1) | group(t.fail.s(), t.add.s(1)) | t.echo.s() | t.note.s(log="after")
    result = steps.on_error(t.errback.s(log="nested-error")).delay()
    return kind(result), events("nested-error", 1), events("after")


@scenario
def a_failure_in_a_chain_in_a_group():
    failing = t.add.s(1, 1) | t.fail.s() | t.note.s(log="not-in-group")
    result = group(failing, t.add.s(2, 2) | t.add.s(1))()
    return lineage(result), get(result), events("not-in-group")


@scenario
def a_failure_in_a_chain_that_is_a_body():
    body = t.fail.s() | t.note.s(log="not-in-body")
    result = chord([t.add.s(1, 1), t.add.s(2, 2)], body).delay()
    return kind(result), get(result), events("not-in-body")


@scenario
def a_failure_before_a_chord():
    result = (t.fail.s() | group(t.add.s(1), t.add.s(2)) | t.echo.s())()
    return get(result)


@scenario
def revoking_a_later_step():
    result = (t.gate.s("before") | t.note.s(log="revoked-step") | t.echo.s())()
    events("before", 1)
    result.parent.revoke()
    end(result.parent)
    record("before-open")
    return kind(result.parent), get(result), events("revoked-step")


# In the caller


@scenario
def apply():
    results = [t.add.apply((1, 2)), t.fail.apply(), t.flaky.apply(["applied"], {"succeed_at": 1})]
    seen = [[result.state, get(result), result.ready()] for result in results]
    hooked = t.hooked.apply(["fail"], link_error=t.errback.s())
    request = t.introspect.apply((1,), task_id="eager", headers={"tenant": 1}).get()
    return seen, events(hooked.id), request, raised(t.fail.apply, throw=True)


@scenario
def always_eager():
    app.conf.task_always_eager = True
    try:
        calls = [
            t.describe.s((1, 2)),
            t.fail.s(),
            t.add.s(1, 1) | t.add.s(1),
            group(t.add.s(1, 1), t.add.s(2, 2)),
            chord([t.add.s(1, 1), t.add.s(2, 2)], t.echo.s()),
            t.add.s(1, 1) | group(t.add.s(1), t.add.s(2)) | t.echo.s(),
        ]
        seen = [get(call.delay()) for call in calls], raised((t.fail.s() | t.add.s(1)).delay)
        app.conf.task_eager_propagates = True
        return seen, raised(t.fail.delay), raised(lambda: t.flaky.delay("eager", 1).get())
    finally:
        app.conf.update(task_always_eager=False, task_eager_propagates=False)


@scenario
def an_interval_schedule():
    ticks = events("pulse", 4)
    gap = statistics.median(second[0] - first[0] for first, second in pairwise(ticks))
    return round(gap), ticks[0][1:]


if __name__ == "__main__":
    observed = {}
    t.add.delay(0, 0).get(timeout=90)
    for name in sys.argv[1:] or SCENARIOS:
        began = time.monotonic()
        try:
            observed[name] = {"observed": SCENARIOS[name]()}
        except Exception as error:
            observed[name] = {"crashed": repr(error)}
        print(name, round(time.monotonic() - began, 1))
    Path("observed.json").write_text(json.dumps(observed, default=repr))
