"""The logic of workflows, with no I/O and no event loop.

identity  how a call is recognised from one replay to the next
history   the events that a workflow records, and what they add up to
order     which recorded outcome is handed over next, and when a new call may start
messages  the topics, followers and other data that pass through a store
"""
