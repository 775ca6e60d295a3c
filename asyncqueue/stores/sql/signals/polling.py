"""The former name of `notifications.polling`."""

from asyncqueue.stores.sql.notifications.polling import *  # noqa: F403
