"""Verbs that run on the server, so that each is one round trip.

A routine commits before it answers, so no lock is held while the server waits for a client.
Routines take the same locks as the portable verbs in `verbs/`, and work side by side with them.
"""
