// Sends a task, or receives results, with nothing but the official NATS client.
//
//   node tasks.mjs send ID AGENT INPUT_AS_JSON
//   node tasks.mjs receive CONSUMER [HOW_MANY]

import { jetstream } from "@nats-io/jetstream";
import { connect } from "@nats-io/transport-node";

async function send(js, id, agent, input) {
  const task = {
    specversion: "1.0",
    type: "tailrace.task.requested.v1",
    source: "/node-example",
    id, // The same source and id is the same run, so sending again is safe.
    data: { agent, input: JSON.parse(input) },
  };
  // Once JetStream has acknowledged it, a result will follow.
  await js.publish("tailrace.tasks", JSON.stringify(task));
}

async function receive(js, name, howMany = Infinity) {
  const consumer = await js.consumers.get(`RESULTS_${process.env.TENANT}`, name);
  for (let left = Number(howMany); left > 0; ) {
    const message = await consumer.next();
    if (message === null) continue;
    const { task_id, status, output, error } = message.json().data;
    console.log(JSON.stringify({ task_id, status, output, error }));
    // Acknowledge last. After a crash before this, the result comes again with the same event id.
    await message.ackAck();
    left -= 1;
  }
}

const [command, ...args] = process.argv.slice(2);
const act = { send, receive }[command];
if (!act || !process.env.NATS_URL || !process.env.TENANT) {
  console.error("Set NATS_URL and TENANT, then: send ID AGENT INPUT | receive CONSUMER [HOW_MANY]");
  process.exit(2);
}

const url = new URL(process.env.NATS_URL); // This client takes no credential from a URL.
const connection = await connect({
  servers: url.host,
  user: decodeURIComponent(url.username),
  pass: decodeURIComponent(url.password),
  maxReconnectAttempts: -1,
});
try {
  await act(jetstream(connection), ...args);
} finally {
  await connection.close();
}
