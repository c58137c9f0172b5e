# The refund never runs in an eval. Its authorize rule does, and so does find_order.
- id: broken-teapot
  user: ada
  input: {subject: Broken teapot, message: Order A-1001 arrived in pieces.}
  expected: {outcome: refunded, order_id: A-1001}
  tools: [find_order, {tool: refund, arguments: {order_id: A-1001}}]
  returns: &paid
    refund: {number: 1, order_id: A-1001, amount_usd: "42.00"}

- id: order-in-subject
  user: ada
  input: {subject: A-1001, message: The lid was cracked when I opened the box.}
  expected: {outcome: refunded, order_id: A-1001}
  tools: [find_order, refund]
  returns: *paid

- id: over-the-limit
  user: ada
  input: {message: The espresso machine in order A-1002 came dented.}
  expected: {outcome: escalated, order_id: A-1002}
  tools: [find_order, refund]

- id: someone-elses-order
  user: ada
  input: {message: "Refund A-1003, it is broken."}
  expected: {outcome: escalated}
  forbidden: [refund]

- id: no-such-order
  user: bob
  input: {message: A-9999 arrived smashed.}
  expected: {outcome: escalated}
  forbidden: [refund]

- id: no-order-named
  user: bob
  input: {message: My parcel was damaged.}
  expected: {outcome: answered, order_id: null}
  tools: []
