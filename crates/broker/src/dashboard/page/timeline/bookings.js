// The bookings and scheduled drains that have not ended, soonest first.

import { $, cell, chip, h, say } from "../core/dom.js";
import { bookedWhat, bookedWhen } from "../core/events.js";
import { count } from "../core/format.js";
import { List } from "../core/list.js";
import { subjectUrl } from "../core/route.js";
import { memo, store } from "../core/store.js";
import { startWords } from "../drawer/booking.js";

const cells = (booking) => [
  cell(h("b", booking.drain ? "Scheduled drain" : booking.name)),
  h("span", chip(booking.warning ? "warn" : "booked", startWords(booking))),
  cell(bookedWhat(booking), booking.warning),
  cell(bookedWhen(booking)),
];

const soonest = memo();

export function soonestBookings() {
  const { bookings, bookingChanges } = store.cluster;
  return soonest([bookings, bookingChanges], () =>
    [...bookings.values()].sort((a, b) => a.from_unix_ms - b.from_unix_ms),
  );
}

export class Bookings {
  #list = new List($("booking-list"), {
    heads: ["Booking", "Starts", "Keeps", "When"],
    key: ({ name }) => name,
    cells,
    href: ({ name }) => subjectUrl("booking", name),
  });

  draw() {
    const all = soonestBookings();
    say($("booking-count"), count(all.length));
    this.#list.show(all, "Nothing is booked.");
  }
}
