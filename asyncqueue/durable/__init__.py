"""Durable execution. Users import it as `asyncqueue.workflows`."""
