// A front end on the official client, which checks each event's shape and their order.
// It is given conversations, and prints what it holds after each turn of each.

import { HttpAgent } from "@ag-ui/client";

async function converse({ url, token, turns }) {
  const agent = new HttpAgent({ url, headers: { Authorization: `Bearer ${token}` } });
  const seen = [];
  for (const [place, { say, status, payload }] of turns.entries()) {
    if (say) agent.addMessage({ id: `user-${place}`, role: "user", content: say });
    const resume = agent.pendingInterrupts.map(({ id }) => ({ interruptId: id, status, payload }));
    const events = [];
    const { result } = await agent.runAgent(resume.length ? { resume } : {}, {
      onEvent: ({ event }) => void events.push(event),
    });
    seen.push({ result, events, messages: structuredClone(agent.messages) });
  }
  return seen;
}

console.log(JSON.stringify(await Promise.all(JSON.parse(process.argv[2]).map(converse))));
