"""One small program for each job queue, run in that queue's own environment. See `probe`."""
