// The head of the queue. Order and reasons follow from the whole ledger, so the broker is asked for them.

import { call } from "./api.js";
import { duration } from "./format.js";
import { Query } from "./query.js";
import { lastSeq, memo, store } from "./store.js";

/** Without an event it is read this often, since time and other tenants change it too. */
const QUIET_MS = 3000;
/** More than anybody scrolls through, and little to send every second. */
const MAX_LISTED = 200;

const head = new Query((_, signal) => call("ListQueue", { page_size: MAX_LISTED }, signal), QUIET_MS);
const current = memo();

/** The id of the request that leaves the queue with this event, if any. */
export const leaver = ({ type, waiting, allocation }) =>
  type === "dequeued" ? waiting.id : type === "granted" && allocation.waiting_id;

/** Its first `requests`, how many are `waiting` in all once that is known, and by node, the first that has `reserved` it. */
export function readQueue() {
  const answer = head.get(null, lastSeq());
  const { value = { requests: [], total: 0 } } = answer;
  return current([answer.value, answer.error, store.events], () => {
    // A listing that was costly to make is served again for some seconds.
    const [left, requests, reserved] = [new Set(store.events.map(leaver)), [], new Map()];
    for (const [at, one] of value.requests.entries()) {
      if (!left.has(one.id)) requests.push({ ...one, place: one.place - (at - requests.length) });
    }
    for (const { id, reserved_nodes } of requests.toReversed())
      reserved_nodes.forEach((name) => reserved.set(name, id));
    const waiting = answer.value ? value.total - (value.requests.length - requests.length) : null;
    return { answer, requests, reserved, waiting };
  });
}

export function estimatedStart({ estimated_start_unix_ms: at }) {
  if (at == null) return "unknown";
  return at - store.now() < 1000 ? "any moment" : `in ${duration(at - store.now())}`;
}
