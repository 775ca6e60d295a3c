"""Runs an `isolate=True` handler in a child process.

    worker                      monitor.py                  child
    executor.py, pool.py,  -->  ends the child's tree  -->  main.py, link.py
    child.py                    when either side goes

The worker sends `messages` that start attempts on one socket. On another, the child asks the
worker to report progress, to log, and to stand in for a store that no other process can reach.
"""
