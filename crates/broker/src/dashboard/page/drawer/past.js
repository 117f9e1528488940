// The kept events of the drawer's subject.

import { constant, list } from "../core/api.js";
import { h, table } from "../core/dom.js";
import { cause, describe, eventTitle } from "../core/events.js";
import { joined, moment, words } from "../core/format.js";
import { Query } from "../core/query.js";
import { store } from "../core/store.js";

const MAX_LISTED = 50;

/**
 * Gives a function from a key, and whether that is live, to its events, newest first, as a query's answer. `request` makes
 * the ListEvents call for a key, and the search ends at an event of the type `first`.
 */
export function pastOf(kind, first, request) {
  const concerns = (key) => (event) =>
    (describe(event).kind === kind && describe(event).subject === key) ||
    (kind === "request" && event.type === "granted" && event.allocation.waiting_id === key);
  const query = new Query(async (key, signal) => {
    const hasFirst = (events) => events.some((it) => it.type === first && concerns(key)(it));
    const { types = [], ...rest } = request(key);
    const { items } = await list(
      "ListEvents",
      { ...rest, types: types.map(constant("EVENT_TYPE")) },
      "events",
      hasFirst,
      signal,
    );
    return items.filter(concerns(key));
  });
  return (key, isLive) => {
    const recent = store.events.filter(concerns(key)).reverse();
    // The page forgets recent events in time, and misses some in a flood.
    const { value, error } = query.get(key, `${recent[0]?.seq} ${isLive}`);
    return { error, value: value && recent.filter(({ seq }) => !(seq <= value[0]?.seq)).concat(value) };
  };
}

export function pastTable(events = []) {
  const row = (event) => [
    moment(event.unix_ms),
    eventTitle(event),
    event.judgement?.verdict.name ??
      (event.type === "alerted" ? joined(event.allocation.alerts.map(({ kind }) => words(kind))) : cause(event)),
  ];
  return (
    events.length > 0 && [
      h("h3", events.length > MAX_LISTED ? `The last ${MAX_LISTED} of ${events.length} events` : "History"),
      table(["Time", "Event", ""], events.slice(0, MAX_LISTED).map(row)),
    ]
  );
}
