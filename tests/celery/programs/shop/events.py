"""A log that every process of the program appends to, in the current folder."""

import json
import time
from pathlib import Path


def record(log, *event):
    with open(f"{log}.log", "a") as file:
        file.write(json.dumps(event, default=repr) + "\n")


def until(condition):
    deadline = time.monotonic() + 30
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return value


def events(log, at_least=0):
    def read():
        path = Path(f"{log}.log")
        return [*map(json.loads, path.read_text().split("\n")[:-1])] if path.exists() else []

    until(lambda: len(read()) >= at_least)
    return read()
