"""Durable workflows: steps, sleeps, signals and child jobs in plain async code.

A workflow is run again from the top whenever it resumes, and recorded calls answer from its
history. So effects, I/O, clocks and randomness go in steps.
"""

from asyncqueue.workflows.errors import Diverged, MailboxFull, StepFailed, WorkflowTooLarge
from asyncqueue.workflows.functions import gather, sleep
from asyncqueue.workflows.signals import Signal
from asyncqueue.workflows.steps import Step, step

__all__ = [
    "Diverged",
    "MailboxFull",
    "Signal",
    "Step",
    "StepFailed",
    "WorkflowTooLarge",
    "gather",
    "sleep",
    "step",
]
