// What lies on one node over time. A bar's height is its part of the node, by the resource of which it takes most.

import { bookedWhat, bookedWhen } from "../core/events.js";
import { RESOURCES, amounts, asked, count, dayAndTime, holder, joined, marks } from "../core/format.js";
import { subjectUrl } from "../core/route.js";
import { isOwn, store, totalOf } from "../core/store.js";

/** On one node. More could not be told apart. */
const MAX_BARS = 24;
/** So that the smallest still shows. */
const LEAST_HEIGHT = 0.06;

const partOf = ({ capacity }, taken) =>
  Math.min(
    1,
    Math.max(LEAST_HEIGHT, ...Object.keys(RESOURCES).map((it) => (capacity[it] ? taken[it] / capacity[it] : 0))),
  );
const heightOf = (node, placements) =>
  placements.some(({ exclusive }) => exclusive) ? 1 : partOf(node, totalOf(placements));
const endWords = (until) => (until === Infinity ? "with no walltime" : `until ${dayAndTime(until)}`);

/** Those that end last lie lowest, so the space above them shows when the node comes free. */
function running(node) {
  const held = store.cluster.allocationsOn(node.name);
  const bars = held.map(({ allocation, here }) => {
    const { id, granted_unix_ms: from, walltime_ms } = allocation;
    const until = walltime_ms == null ? Infinity : Math.max(store.now(), from + walltime_ms);
    return { allocation, here, id, from, until, height: heightOf(node, here) };
  });
  bars.sort((a, b) => (a.until === b.until ? 0 : b.until - a.until));
  const rest = bars.splice(MAX_BARS);
  const shown = bars.map(({ allocation, here, id, ...bar }) => ({
    ...bar,
    kind: isOwn(allocation) ? "running.own" : "running",
    href: subjectUrl("allocation", id),
    label: holder(allocation),
    title: joined([id, holder(allocation), amounts(totalOf(here)), ...marks(allocation), endWords(bar.until)]),
  }));
  if (rest.length) {
    const [from, height] = [
      rest.reduce((least, it) => Math.min(least, it.from), Infinity),
      heightOf(
        node,
        rest.flatMap(({ here }) => here),
      ),
    ];
    shown.push({
      kind: "running",
      from,
      until: rest[0].until,
      height,
      href: subjectUrl("node", node.name),
      title: `${count(rest.length)} more`,
    });
  }
  // A launcher is told how full the node is, and not by what.
  const seen = totalOf(held.flatMap(({ here }) => here));
  const unseen = Object.fromEntries(Object.keys(RESOURCES).map((it) => [it, Math.max(0, node.granted[it] - seen[it])]));
  if (amounts(unseen)) {
    const title = `${amounts(unseen)} held by other tenants`;
    shown.unshift({
      kind: "running.others",
      from: store.now(),
      until: Infinity,
      height: partOf(node, unseen),
      href: subjectUrl("node", node.name),
      label: "other tenants",
      title,
    });
  }
  // They may each take most of another resource.
  const scale = Math.max(
    1,
    shown.reduce((sum, { height }) => sum + height, 0),
  );
  let top = 1;
  return shown.map((bar) => ({ ...bar, height: bar.height / scale, top: (top -= bar.height / scale) }));
}

/** They hang from the top, each below the earlier ones that it overlaps. */
function booked(node, bookings) {
  const bars = [];
  for (const booking of bookings.slice(0, 10 * MAX_BARS)) {
    const [from, until] = [booking.from_unix_ms, booking.until_unix_ms ?? Infinity];
    const height = heightOf(
      node,
      booking.placements.filter((it) => it.node === node.name),
    );
    const below = Math.max(
      0,
      ...bars.filter((it) => it.from < until && from < it.until).map((it) => it.top + it.height),
    );
    bars.push({
      kind: booking.drain ? "drain" : "booking",
      from,
      until,
      height,
      top: Math.min(below, 1 - height),
      href: subjectUrl("booking", booking.name),
      label: booking.drain ? booking.drain_reason || "drain" : booking.name,
      title: joined([booking.name, bookedWhat(booking), bookedWhen(booking), booking.warning]),
    });
  }
  return bars;
}

export function estimateBar(request, top, height) {
  const from = Math.max(store.now(), request.estimated_start_unix_ms);
  const until = request.walltime_ms == null ? Infinity : from + request.walltime_ms;
  const title = joined([
    request.id,
    holder(request),
    asked(request),
    `from about ${dayAndTime(from)}`,
    endWords(until),
  ]);
  return {
    kind: "estimate",
    from,
    until,
    top,
    height,
    href: subjectUrl("request", request.id),
    label: holder(request),
    title,
  };
}

function estimated(node, request) {
  // The broker names the nodes that it reserves, and not what it keeps on each.
  const each = Object.fromEntries(
    Object.keys(RESOURCES).map((it) => [it, request.asked[it] / request.reserved_nodes.length]),
  );
  return estimateBar(request, 0, request.exclusive ? 1 : partOf(node, each));
}

function unavailable(node, bookings) {
  const isScheduled = bookings.some(({ drain, started }) => drain && started);
  const label =
    node.state !== "ready" ? node.state : node.drained && !isScheduled && joined(["drained", node.drain_reason], ": ");
  const bar = {
    kind: "drain",
    from: store.now(),
    until: Infinity,
    top: 0,
    height: 1,
    href: subjectUrl("node", node.name),
  };
  return label ? [{ ...bar, label, title: label }] : [];
}

/** Each has `from` and `until` in time, and `top` and `height` as parts of the row. The later ones lie on top. */
export const barsOf = (node, bookings, requests) => [
  ...unavailable(node, bookings),
  ...booked(node, bookings),
  ...requests.filter(({ reserved_nodes }) => reserved_nodes.includes(node.name)).map((it) => estimated(node, it)),
  ...running(node),
];
