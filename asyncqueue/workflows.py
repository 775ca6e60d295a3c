"""Durable workflows: steps, signals and child jobs in ordinary asyncio code.

A workflow is run again from the top whenever it resumes, and recorded calls answer from its
history. So effects, I/O, clocks and randomness go in steps.
"""

from asyncqueue.durable.control.current import NotDurable
from asyncqueue.durable.runtime.errors import Diverged, MailboxFull, StepFailed, WorkflowTooLarge
from asyncqueue.durable.runtime.functions import gather, now, patched, restart, sleep
from asyncqueue.durable.runtime.signals import Signal
from asyncqueue.durable.runtime.steps import Step, step

__all__ = [
    "Diverged",
    "MailboxFull",
    "NotDurable",
    "Signal",
    "Step",
    "StepFailed",
    "WorkflowTooLarge",
    "gather",
    "now",
    "patched",
    "restart",
    "sleep",
    "step",
]
