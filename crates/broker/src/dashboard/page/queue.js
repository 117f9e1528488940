// The head of the queue. Order and reasons follow from the whole ledger, so the broker is asked for them.

import { call } from "./api.js";
import { $, chip, h, matcher, say } from "./dom.js";
import { asked, count, duration, holder, marks, pairs, plural, waitWords } from "./format.js";
import { List } from "./list.js";
import { store } from "./store.js";

/** Without an event it is read this often, since time and other tenants change it too. */
const QUIET_MS = 3000;
/** More than anybody scrolls through, and little to send every second. */
const MAX_LISTED = 200;

export function start({ estimated_start_unix_ms: at }) {
  if (at == null) return "unknown";
  return at - store.now() < 1000 ? "any moment" : `in ${duration(at - store.now())}`;
}

function searchText(request) {
  const { id, tags, reserved_nodes } = request;
  const parts = [id, holder(request), ...pairs(tags), ...marks(request), waitWords(request)[1], ...reserved_nodes];
  return parts.join(" ").toLowerCase();
}

function cells(request) {
  const { id, place, tenant, user, tags, priority, processes, walltime_ms, rejection, reserved_nodes } = request;
  const terms = [
    walltime_ms ? `for ${duration(walltime_ms)}` : "no walltime",
    processes > 1 && `${count(processes)} processes`,
    priority && `priority ${priority}`,
    ...marks(request),
  ];
  const timeout = request.wait?.timeout_ms;
  return [
    h("span.soft", count(place)),
    h("span", h("code", id), h("small", pairs(tags).join(" "))),
    h("span", tenant, h("small", user)),
    h("span", asked(request), h("small", terms.filter(Boolean).join(" · "))),
    h(
      "span",
      duration(store.now() - request.queued_unix_ms),
      timeout != null && h("small", `of ${duration(timeout)}`),
    ),
    Object.assign(h("span", chip(...waitWords(request))), { title: rejection?.message ?? "" }),
    h(
      "span",
      h(request.estimated_start_unix_ms == null ? "span.soft" : "span", start(request)),
      reserved_nodes.length > 0 && h("small.reserved", `${plural(reserved_nodes.length, "node")} reserved`),
    ),
  ];
}

export class Queue {
  /** The last event before it was read, and when that was. */
  #read = { seq: null, at: 0 };

  constructor(detail, feed) {
    this.feed = feed;
    const open = (request) => detail.open("request", request.id, request);
    this.list = new List($("queue-list"), { key: ({ id }) => id, cells, open });
  }

  draw() {
    const [{ requests, waiting }, matches] = [store.queue, matcher($("queue-filter"))];
    const chosen = matches ? requests.filter((one) => matches((one.text ??= searchText(one)))) : requests;
    const part = matches || requests.length < waiting ? `${count(chosen.length)} of ` : "";
    say($("queue-count"), part + count(waiting));
    const isCut = requests.length > 0 && requests.length < waiting;
    say($("queue-rest"), isCut ? `Only the first ${count(requests.length)}; allot queue has the rest` : "");
    this.list.show(chosen, waiting ? "No request here matches." : "Nothing is waiting.");
  }

  async refresh() {
    const read = { seq: this.feed.lastSeq, at: performance.now() };
    if (read.seq === this.#read.seq && read.at - this.#read.at < QUIET_MS) return;
    const [head, { dequeued }, reserved] = [await call("ListQueue", { page_size: MAX_LISTED }), this.feed, new Map()];
    // A listing that was costly to make is served again for some seconds.
    const requests = [];
    for (const [at, one] of head.requests.entries()) {
      if (!dequeued.has(one.id)) requests.push({ ...one, place: one.place - (at - requests.length) });
    }
    const waiting = head.total - (head.requests.length - requests.length);
    for (const { id, reserved_nodes } of requests)
      reserved_nodes.forEach((name) => reserved.has(name) || reserved.set(name, id));
    [store.queue, this.#read] = [{ requests, waiting, reserved }, read];
    store.changed();
  }
}
