// The newest events.

import { bookingNotes } from "./bookings.js";
import { $, h, matcher } from "./dom.js";
import {
  amounts,
  asked,
  clock,
  duration,
  holder,
  marks,
  millis,
  nodesOf,
  pairs,
  quotaNotes,
  troubles,
  verdictWords,
  words,
} from "./format.js";
import { List } from "./list.js";
import { memo, totalOf } from "./store.js";

/** `allot watch` has the rest. */
const MAX_EVENTS = 2000;
const TONES = {
  granted: "info",
  resized: "info",
  revoked: "bad",
  alerted: "warn",
  node_joined: "good",
  node_ready: "good",
  node_suspect: "warn",
  node_rebooted: "warn",
  node_drained: "warn",
  node_lost: "bad",
  mass_silence_began: "bad",
  booked: "info",
  booking_started: "info",
  booking_moved: "warn",
};

function describe(event) {
  const { type, end_reason, dequeue_reason, node, allocation, pool, judgement, waiting, tenant, usage } = event;
  const plain = { title: words(type), tone: TONES[type] ?? "quiet", subject: "", notes: [] };
  if (allocation) {
    const taken = [amounts(totalOf(allocation.placements)), ...pairs(allocation.pools)]
      .filter(Boolean)
      .join(", ");
    const why = [
      allocation.revoke_reason,
      ...(type === "alerted" ? troubles(allocation).map(([, text]) => text) : []),
    ];
    const notes = [
      ...why,
      holder(allocation),
      `${taken} on ${nodesOf(allocation)}`,
      allocation.waiting_id && `waited ${duration(allocation.waited_ms)}`,
      ...marks(allocation),
      ...pairs(allocation.tags),
    ];
    const ending = end_reason && {
      title: words(end_reason),
      tone: end_reason === "released" ? "quiet" : "warn",
    };
    return { ...plain, ...ending, subject: allocation.id, kind: "allocation", notes };
  }
  if (judgement) {
    const [{ allocation_id: subject, verdict }, [tone, title]] = [judgement, verdictWords(judgement.verdict)];
    return { title, tone, subject, kind: "allocation", notes: [verdict.name, verdict.message] };
  }
  if (waiting) {
    const left = dequeue_reason && { title: words(dequeue_reason), tone: dequeue_reason === "cancelled" ? "quiet" : "warn" };
    const notes = [holder(waiting), asked(waiting), ...marks(waiting), ...pairs(waiting.tags)];
    return { ...plain, ...left, subject: waiting.id, kind: "request", notes };
  }
  if (event.booking) {
    const { booking, booking_end } = event;
    const warned = booking.warning ? { tone: "warn" } : { title: "warning cleared", tone: "good" };
    const ending = booking_end && { title: `booking ${booking_end}`, tone: booking_end === "unused" ? "warn" : "quiet" };
    const notes = [booking.warning, ...bookingNotes(booking), ...pairs(booking.tags)];
    return { ...plain, ...(type === "booking_warned" && warned), ...ending, subject: booking.name, notes };
  }
  if (event.job) {
    const { id, index, name, state, attempt } = event.job;
    const notes = [name, words(attempt?.ending?.state ?? state ?? ""), attempt && `on ${attempt.node}`, holder(event.job)];
    return { ...plain, subject: `job ${id}${index == null ? "" : `_${index}`}`, notes };
  }
  if (tenant) return { ...plain, subject: tenant.name, notes: tenant.quota ? quotaNotes(tenant.quota) : [] };
  if (usage) {
    const hours = (number, unit) => `${millis(1000 * number)} ${unit}-hours`;
    const notes = [hours(usage.cpu_hours_used, "CPU"), hours(usage.gpu_hours_used, "GPU")];
    return { ...plain, subject: usage.tenant, notes };
  }
  if (node)
    return { ...plain, subject: node.name, kind: "node", notes: [node.drain_reason, amounts(node.capacity)] };
  return pool ? { ...plain, subject: pool.name, notes: [`capacity ${pool.capacity}`] } : plain;
}

/** Worked out only for events that are shown or searched. */
function entry(event) {
  if (!event.entry) {
    const { notes, ...rest } = describe(event);
    const note = [...notes, `by ${event.actor}`].filter(Boolean).join(" · ");
    event.entry = {
      ...rest,
      note,
      text: `${event.type} ${rest.title} ${rest.subject} ${note}`.toLowerCase(),
    };
  }
  return event.entry;
}

function cells(event) {
  const { title, tone, subject, note } = entry(event);
  const notes = Object.assign(h("small", note), { title: note });
  return [h("span", h(`b.${tone}`, title), " ", h("code", subject)), h("small", clock(event.unix_ms)), notes];
}

export class Feed {
  /** Oldest first. */
  #events = [];
  #chosen = memo();

  constructor(detail) {
    const open = (event) => {
      const { kind, subject } = entry(event);
      if (kind) detail.open(kind, subject, event.allocation ?? event.waiting);
    };
    this.list = new List($("event-list"), { key: ({ seq }) => seq, cells, open });
  }

  get lastSeq() {
    return this.#events.at(-1)?.seq ?? 0;
  }

  /** The ids of the requests that have lately left the queue, with a grant or without. */
  get dequeued() {
    const id = ({ dequeue_reason, waiting, allocation }) => (dequeue_reason ? waiting.id : allocation?.waiting_id);
    return new Set(this.#events.map(id));
  }

  add(events) {
    if (events.length) this.#events = this.#events.concat(events).slice(-MAX_EVENTS);
  }

  clear() {
    this.#events = [];
  }

  draw() {
    const [filter, kind] = [$("event-filter"), $("event-kind").value];
    const isOfKind = (event) => {
      if (kind === "trouble") return ["warn", "bad"].includes(entry(event).tone);
      return kind === "queue" ? event.waiting : event.type.startsWith(kind);
    };
    const chosen = this.#chosen([this.#events, filter.value, kind], () => {
      const matches = matcher(filter);
      return this.#events
        .filter((event) => isOfKind(event) && (!matches || matches(entry(event).text)))
        .reverse();
    });
    this.list.show(chosen, this.#events.length ? "No recent event matches." : "Nothing has happened yet.");
  }
}
