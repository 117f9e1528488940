// The cluster in a few numbers.

import { $, chip, fill, h, meter } from "../core/dom.js";
import { NODE_TONES, count, states } from "../core/format.js";
import { readQueue } from "../core/queue.js";
import { link, route, url } from "../core/route.js";
import { memo, store } from "../core/store.js";

export class Summary {
  #counted = memo();

  draw() {
    const { nodes, allocations, flagged, pools, nodeChanges } = store.cluster;
    const byState = this.#counted([store.cluster, nodeChanges], () => {
      const counts = { ready: 0, suspect: 0, lost: 0, drained: 0 };
      for (const node of nodes.values()) counts[states(node)[0]]++;
      return Object.entries(counts).filter(([, number]) => number);
    });
    const figure = (number, name) => [h("strong", number == null ? "–" : count(number)), h("span.soft", name)];
    const things = (number, noun) => figure(number, number === 1 ? noun : `${noun}s`);
    const state = ([name, number]) =>
      link(route.with({ nodes: name }), chip(NODE_TONES[name], `${count(number)} ${name}`));
    const pool = ([name, { granted, capacity }]) =>
      h("div", name, h("span.soft", ` ${count(granted)} of ${count(capacity)}`), meter("info", granted / capacity));
    fill(
      $("summary"),
      h(
        "div.figures",
        link(url("timeline"), things(nodes.size, "node")),
        link(url("allocations"), things(allocations.size, "allocation")),
        h("div", figure(readQueue().waiting, "waiting")),
        link(url("allocations", { view: "flagged" }), figure(flagged.size, "flagged")),
      ),
      h("div.chips", byState.map(state)),
      [...pools].map(pool),
    );
  }
}
