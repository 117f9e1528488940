// One booking or scheduled drain, in the drawer.

import { placementTable } from "../core/answers.js";
import { call } from "../core/api.js";
import { chip, chips, facts, h } from "../core/dom.js";
import { bookedFor, holdings } from "../core/events.js";
import { duration, moment, pairs, quoted } from "../core/format.js";
import { unanswered } from "../core/query.js";
import { isOperator, mayChange, store } from "../core/store.js";
import { pastOf, pastTable } from "./past.js";

const TYPES = ["booked", "booking_started", "booking_moved", "booking_warned", "booking_ended"];

const past = pastOf("booking", "booked", (name) => ({ search: name, types: TYPES }));

export const startWords = ({ started, from_unix_ms }) =>
  started ? "started" : `in ${duration(from_unix_ms - store.now())}`;

export function bookingView(name) {
  const [live, history] = [store.cluster.bookings.get(name), past(name, store.cluster.bookings.has(name))];
  const [last] = history.value ?? [];
  const booking = live ?? last?.booking;
  if (!booking)
    return {
      title: `Booking ${name}`,
      body: h("p.soft", history.value ? "There is no such booking, as far as you may see." : unanswered(history)),
    };
  const { drain, from_unix_ms, until_unix_ms, unused_after_ms, warning } = booking;
  const label = drain ? "Cancel drain" : "Unbook";
  const unbook = {
    label,
    pending: "Cancelling…",
    applies: true,
    question: `Give up ${name}?`,
    run: () => call("Unbook", { name }),
  };
  return {
    title: drain ? "Scheduled drain" : `Booking ${name}`,
    body: [
      h("div.chips", live ? chip("booked", startWords(live)) : chip("quiet", `ended: ${last.booking_end}`)),
      warning && h("p.problem", warning),
      facts({
        Reason: booking.drain_reason,
        For: !drain && bookedFor(booking),
        Keeps: !drain && holdings(booking),
        From: moment(from_unix_ms),
        Until:
          until_unix_ms == null
            ? "it is undrained"
            : `${moment(until_unix_ms)}, after ${duration(until_unix_ms - from_unix_ms)}`,
        "Given up": unused_after_ms && `if unused ${duration(unused_after_ms)} after its start`,
        "To use it": live && !drain && h("code", `allot submit --booking ${quoted(name)} …`),
        Tags: chips(pairs(booking.tags)),
      }),
      placementTable(booking.placements),
      pastTable(history.value),
    ],
    actions: live && (drain ? isOperator() : mayChange(live)) ? [unbook] : [],
  };
}
