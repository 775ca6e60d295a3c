// BullMQ's flows on Node: one parent that gets its children's results. It reports as probe.py does.
const fs = require("node:fs");
const { FlowProducer, Worker } = require("bullmq");

const orders = JSON.parse(process.env.BENCH);
const { hostname, port } = new URL(orders.url);
const connection = { host: hostname, port: Number(port) };
const queueName = "default";

let finish;
const handle = async (job) =>
  job.name === "child" ? job.data.number : Object.keys(await job.getChildrenValues()).length;
const worker = new Worker(queueName, handle, { connection, concurrency: orders.concurrency });
worker.on("completed", (job, result) => job.name === "parent" && finish(result));
const flows = new FlowProducer({ connection });

async function fanOut(length) {
  const began = performance.now();
  const finished = new Promise((resolve) => (finish = resolve));
  const children = Array.from({ length }, (_, number) => ({ name: "child", queueName, data: { number } }));
  await flows.add({ name: "parent", queueName, children });
  if ((await finished) !== length) throw new Error("the parent lacks some results");
  return (performance.now() - began) / 1000;
}

fanOut(orders.warm_up)
  .then(() => fanOut(orders.count))
  .then((seconds) => fs.appendFileSync(orders.report, JSON.stringify({ seconds }) + "\n"));
