"""A stored schedule's cursor."""

from asyncqueue import App, Cron
from asyncqueue.api.call import spec_of
from asyncqueue.api.plan import Plan


def test_a_plan_that_takes_over_repeats_no_tick_that_was_fired_meanwhile():
    plan = Plan.of(Cron(every=60), spec_of(App("memory://").call("beat")))
    old = plan.fired([60_000], [plan.job(60_000)], cursor=120_000)

    assert plan.replacing(old, now=59_999).cursor == 120_000
    assert plan.replacing(old, now=500_000).cursor == 120_000
    assert plan.replacing(None, now=59_999).cursor == 60_000
