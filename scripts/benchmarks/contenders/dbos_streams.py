"""DBOS's streams, written from a step, which is faster than from the workflow's own code."""

import threading
import time

from dbos import DBOS

from scripts.benchmarks.contenders.probe import ORDERS, report

DBOS(config={"name": "bench", "system_database_url": ORDERS.url, "log_level": "WARNING"})


@DBOS.step()
def write(count):
    began = time.monotonic()
    for _ in range(count):
        DBOS.write_stream("tokens", "sixteen letters.")
    return count / (time.monotonic() - began)


@DBOS.workflow()
def pour(count):
    return write(count)


if __name__ == "__main__":
    DBOS.launch()
    pour(20)
    report(rate=pour(ORDERS.count))
    threading.Event().wait()
