// The cluster in a few numbers.

import { $, chip, fill, h, meter } from "./dom.js";
import { NODE_TONES, count, states } from "./format.js";
import { memo, store } from "./store.js";

const counted = memo();

export function drawSummary() {
  const { nodes, allocations, flagged, pools, nodeChanges } = store.cluster;
  const byState = counted([store.cluster, nodeChanges], () => {
    const counts = { ready: 0, suspect: 0, lost: 0, drained: 0 };
    for (const node of nodes.values()) states(node).forEach((state) => counts[state]++);
    return Object.entries(counts).filter(([, number]) => number);
  });
  const figure = (number, name) => h("div", h("strong", count(number)), h("span.soft", name));
  const pool = ([name, { granted, capacity }]) =>
    h(
      "div",
      name,
      h("span.soft", ` ${count(granted)} of ${count(capacity)}`),
      meter("info", granted / capacity),
    );
  fill(
    $("summary"),
    h(
      "div.figures",
      figure(nodes.size, "nodes"),
      figure(allocations.size, "allocations"),
      figure(store.queue.waiting, "waiting"),
      figure(flagged.size, "flagged"),
    ),
    h(
      "div.chips",
      byState.map(([state, number]) => chip(NODE_TONES[state], `${count(number)} ${state}`)),
    ),
    [...pools].map(pool),
  );
}
