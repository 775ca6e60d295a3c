"""Loggers for tasks. The worker adds the task's name and the job's id to their lines."""

import logging

get_logger = logging.getLogger


def get_task_logger(name: str) -> logging.Logger:
    """A logger whose parent is `celery.task`, so that logging settings for that name apply."""
    if name in ("celery", "celery.task"):
        raise RuntimeError(f"the logger name {name!r} is reserved; pass __name__")
    logger = logging.getLogger(name)
    logger.parent = logging.getLogger("celery.task")
    return logger
