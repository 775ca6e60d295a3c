// Graphile Worker on Node, alone or in a fleet. It takes the same orders, and gives the same
// reports, as probe.py and fleet_job.py.
process.env.NO_LOG_SUCCESS = "1";
const fs = require("node:fs");
const { setTimeout: sleep } = require("node:timers/promises");
const { makeWorkerUtils, run } = require("graphile-worker");

const orders = JSON.parse(process.env.BENCH);
const BATCH = 1000, FAILING_EVERY = 20;

const file = fs.openSync(orders.report, "a");
const report = (fields) => fs.writeSync(file, JSON.stringify(fields) + "\n");
const clock = () => Number(process.hrtime.bigint()) / 1e9;

async function producer() {
  const utils = await makeWorkerUtils({ connectionString: orders.url });
  await utils.migrate();
  const job = (_, number) => ({
    identifier: "work",
    payload: { due: clock(), fails: orders.variant === "failing" && number % FAILING_EVERY === 0 },
  });
  for (const [, jobs] of orders.steps) {
    const began = clock();
    for (let done = 0; done < jobs; done += BATCH) {
      await utils.addJobs(Array.from({ length: Math.min(BATCH, jobs - done) }, job));
    }
    report({ rate: jobs / (clock() - began) });
  }
  await utils.release();
}

function worker() {
  let count = 0, started = !orders.gate, hasReported = false;
  const work = async ({ due, fails }, { job }) => {
    while (!started) {
      if (!hasReported) report({ ready: (hasReported = true) });
      await sleep(100);
      started = fs.existsSync(orders.gate);
    }
    if (orders.sleep) await sleep(orders.sleep * 1000);
    if (fails && job.attempts === 1) throw new Error("the first attempt fails");
    if (++count === 1 || count % orders.every === 0) {
      const at = clock();
      report({ count, at, lag: at - due });
    }
  };
  // The pool and the batching are those of https://worker.graphile.org/docs/performance.
  const worker = {
    connectionString: orders.url,
    concurrentJobs: orders.concurrency,
    maxPoolSize: 25,
    localQueue: { size: 500 },
    completeJobBatchDelay: 0,
    failJobBatchDelay: 0,
  };
  run({ taskList: { work }, preset: { worker } });
}

orders.steps.length ? producer() : worker();
