"""The logic of workflows, with no I/O and no event loop.

identity  how a call is recognised from one replay to the next
events    what a workflow writes to its history
history   the state that those events add up to
matching  which recorded call a new one is, and which outcome is handed over next
children  what a history and a journal say of the children of one call
messages  the topics, callbacks and other data that pass through a store
"""
