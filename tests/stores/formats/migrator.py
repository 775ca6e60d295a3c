"""`python -m tests.stores.formats.migrator CALLS` migrates a store, and dies on the way.

It exits with `KILLED`, cleaning nothing up, at that many calls into the stores' migration code.
"""

import asyncio
import itertools
import os
import sys
import threading

from tests.support import app_from_env

KILLED = 9


def die_after(most):
    calls = itertools.count(1)

    def profile(frame, event, _):
        path = frame.f_code.co_filename
        is_migrating = "asyncqueue/stores" in path and "migrat" in path
        if event == "call" and is_migrating and next(calls) >= most:
            os._exit(KILLED)

    threading.setprofile(profile)
    sys.setprofile(profile)


if __name__ == "__main__":
    die_after(float(sys.argv[1]))
    asyncio.run(app_from_env().migrate())
