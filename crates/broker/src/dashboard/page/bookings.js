// The bookings and scheduled drains that have not ended, soonest first.

import { $, chip, fill, h, say } from "./dom.js";
import { amounts, count, dayAndTime, duration, holder, nodesOf, pairs } from "./format.js";
import { memo, store, totalOf } from "./store.js";

/** `allot bookings` has the rest. */
const MAX_LISTED = 50;
/** A booking may name a thousand. */
const MAX_USERS_NAMED = 4;

function usersOf({ tenant, user, users, whole_tenant }) {
  if (whole_tenant) return `all of ${tenant}`;
  const all = [...new Set([user, ...users])].filter(Boolean);
  const more = all.length > MAX_USERS_NAMED ? ` +${count(all.length - MAX_USERS_NAMED)}` : "";
  return holder({ tenant, user: all.slice(0, MAX_USERS_NAMED).join(", ") }) + more;
}

/** What it keeps, where and for whom; and when. */
export function bookingNotes(booking) {
  const { drain, drain_reason, placements, pools, from_unix_ms, until_unix_ms } = booking;
  const kept = [amounts(totalOf(placements)), ...pairs(pools), placements.some((it) => it.exclusive) && "exclusive"];
  const where = placements.length ? ` on ${nodesOf(booking)}` : "";
  return [
    drain
      ? `drain of ${nodesOf(booking)}${drain_reason && `: ${drain_reason}`}`
      : `${kept.filter(Boolean).join(", ")}${where} for ${usersOf(booking)}`,
    `${dayAndTime(from_unix_ms)} until ${until_unix_ms == null ? "undrained" : dayAndTime(until_unix_ms)}`,
  ];
}

function row(booking) {
  const { name, started, from_unix_ms, warning } = booking;
  const [what, when] = bookingNotes(booking);
  const state = started ? "started" : `in ${duration(from_unix_ms - store.now())}`;
  return h(
    "li",
    h("header", h("b", name), warning !== "" && chip("warn", "warning"), h("span.soft", state)),
    h("div", what),
    h("small.soft", when),
    warning !== "" && h("p.problem", warning),
  );
}

export class Bookings {
  #soonest = memo();

  draw() {
    const { bookings, bookingChanges } = store.cluster;
    const listed = this.#soonest([bookings, bookingChanges], () =>
      [...bookings.values()].sort((a, b) => a.from_unix_ms - b.from_unix_ms).slice(0, MAX_LISTED),
    );
    $("bookings").hidden = listed.length === 0;
    say($("booking-count"), (listed.length < bookings.size ? `${count(listed.length)} of ` : "") + count(bookings.size));
    fill($("booking-list"), listed.map(row));
  }
}
