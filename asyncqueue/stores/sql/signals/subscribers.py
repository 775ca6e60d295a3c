"""The former name of `notifications.subscribers`."""

from asyncqueue.stores.sql.notifications.subscribers import *  # noqa: F403
