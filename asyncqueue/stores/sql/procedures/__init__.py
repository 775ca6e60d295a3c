"""The common case of the busiest verbs, run on the server in one round trip.

A procedure commits before it answers, so no lock is held while the server waits for a client. It
knows only plain jobs that are enqueued, claimed and completed. At anything else it rolls back and
declines, and the portable verb in `verbs/` does the whole request.
"""
