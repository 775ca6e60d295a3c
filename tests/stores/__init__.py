"""One suite for every store.

`contract` drives the stores directly. The modules beside it go through the public API.
"""
