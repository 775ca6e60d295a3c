"""The common case of the busiest verbs on MySQL and MariaDB.

These routines know only plain jobs that are enqueued, claimed and completed. At anything else they
roll back and decline, and the portable verb does the whole request. They are kept because a fleet
of small workers across a network runs such jobs about nine times faster with them.
"""
