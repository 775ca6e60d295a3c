// BullMQ on Node. It takes the same orders, and gives the same reports, as probe.py.
const fs = require("node:fs");
const { setTimeout: sleep } = require("node:timers/promises");
const { Queue, Worker } = require("bullmq");

const orders = JSON.parse(process.env.BENCH);
const BATCH = 1000, AT_ONCE = 100, GAP_MS = 20;
const { hostname, port } = new URL(orders.url);
const connection = { host: hostname, port: Number(port) };

const file = fs.openSync(orders.report, "a");
const report = (fields) => fs.writeSync(file, JSON.stringify(fields) + "\n");
const clock = () => Number(process.hrtime.bigint()) / 1e9;

async function producer() {
  const queue = new Queue("default", { connection });
  const one = () => queue.add("noop", { due: clock() });
  const inBatches = async (jobs, size, send) => {
    for (let done = 0; done < jobs; done += size) await send({ length: Math.min(size, jobs - done) });
  };
  const job = () => ({ name: "noop", data: { due: clock() } });
  const routines = {
    one: (jobs) => inBatches(jobs, 1, one),
    bulk: (jobs) => inBatches(jobs, BATCH, (batch) => queue.addBulk(Array.from(batch, job))),
    together: (jobs) => inBatches(jobs, AT_ONCE, (batch) => Promise.all(Array.from(batch, one))),
    trickle: (jobs) => inBatches(jobs, 1, () => sleep(GAP_MS * (0.5 + Math.random())).then(one)),
  };
  for (const [routine, jobs] of orders.steps) {
    const began = clock();
    await routines[routine](jobs);
    report({ rate: jobs / (clock() - began) });
  }
  await queue.close();
}

function worker() {
  let count = 0;
  const noop = async ({ data: { due } }) => {
    if (++count === 1 || count % orders.every === 0) {
      const at = clock();
      report({ count, at, lag: at - due });
    }
    return due;
  };
  new Worker("default", noop, { connection, concurrency: orders.concurrency });
}

orders.steps.length ? producer() : worker();
