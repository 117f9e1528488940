// The table of live allocations.

import { call } from "./api.js";
import { $, chip, h, matcher, meter, say } from "./dom.js";
import {
  RESOURCES,
  amount,
  count,
  duration,
  holder,
  marks,
  nodesOf,
  pairs,
  share,
  troubles,
  verdictWords,
} from "./format.js";
import { List } from "./list.js";
import { memo, store, totalOf } from "./store.js";

/** A pause between two batches of work is no news. */
const IDLE_SHOWN_MS = 5000;
/** In the order of sizes, a GPU counts as this many CPUs: about what comes with one. */
const GPU_OUTWEIGHS = 16;

function searchText(allocation) {
  const { id, tags, placements } = allocation;
  const parts = [id, holder(allocation), ...pairs(tags), ...placements.map(({ node }) => node)];
  return [...parts, ...marks(allocation), ...troubles(allocation).map(([, text]) => text)].join(" ").toLowerCase();
}

function bulk({ placements }) {
  const { gpu_millis, cpu_millis } = totalOf(placements);
  return gpu_millis * GPU_OUTWEIGHS + cpu_millis;
}

/** Sizes are few, so grouping by them is far quicker than sorting. */
function largestFirst(allocations) {
  const groups = [...Map.groupBy(allocations, (one) => (one.bulk ??= bulk(one)))];
  return groups.sort((a, b) => b[0] - a[0]).flatMap(([, alike]) => alike);
}

/** Used beside granted, or the grant alone if nothing measures it. */
export function usage(allocation, resource) {
  const [granted, used] = [totalOf(allocation.placements)[resource], allocation.used?.[resource]];
  if (!granted) return h("span.soft", "–");
  if (used == null) return h("span", h("span.soft", "? of "), amount(resource, granted));
  return h("span", share(resource, used, granted), meter(used > granted ? "warn" : "good", used / granted));
}

export function standing(allocation) {
  const { used, verdicts } = allocation;
  const idle = used?.idle_ms >= IDLE_SHOWN_MS ? ["warn", `idle ${duration(used.idle_ms)}`] : null;
  const shown = troubles(allocation)[0] ?? idle ?? (verdicts.length ? verdictWords(verdicts[0]) : null);
  return shown ? chip(...shown) : h("span.soft", "–");
}

function cells(allocation) {
  const { id, tenant, user, tags, placements, granted_unix_ms, ttl_ms, walltime_ms } = allocation;
  const processes = placements.reduce((sum, placement) => sum + placement.processes, 0);
  const age = duration(store.now() - granted_unix_ms) + (walltime_ms ? ` of ${duration(walltime_ms)}` : "");
  const notes = [...marks(allocation), ...(processes > 1 ? [`${count(processes)} processes`] : [])];
  return [
    h("span", h("code", id), h("small", pairs(tags).join(" "))),
    h("span", tenant, h("small", user)),
    h("span", nodesOf(allocation), h("small", notes.join(" · "))),
    h("span", age, h("small", ttl_ms ? `lease ${duration(ttl_ms)}` : "no lease")),
    Object.keys(RESOURCES).map((resource) => usage(allocation, resource)),
    h("span", standing(allocation)),
  ];
}

export class Allocations {
  #chosen = memo();

  constructor(detail) {
    this.detail = detail;
    const open = ({ id }) => detail.open("allocation", id);
    this.list = new List($("allocation-list"), { key: ({ id }) => id, cells, open });
  }

  draw() {
    const [{ cluster }, filter, view] = [store, $("allocation-filter"), $("allocation-view").value];
    const chosen = this.#chosen([cluster, cluster.allocationChanges, filter.value, view], () => {
      const matches = matcher(filter);
      let all = [...cluster.allocations.values()];
      if (view === "flagged") all = all.filter(({ id }) => cluster.flagged.has(id));
      if (matches) all = all.filter((one) => matches((one.text ??= searchText(one))));
      if (view === "oldest") return all;
      return view === "newest" ? all.reverse() : largestFirst(all);
    });
    const { size } = cluster.allocations;
    say(
      $("allocation-count"),
      chosen.length === size ? count(size) : `${count(chosen.length)} of ${count(size)}`,
    );
    this.list.show(chosen, size ? "No allocation matches." : "Nothing is granted.");
  }

  /** Events carry no usage, so it is asked for what is in view. */
  async measure() {
    const ids = [...this.list.visible(), ...this.detail.allocations].map(({ id }) => id);
    if (!ids.length) return;
    const { allocations } = await call("ListAllocations", { filter: { allocation_ids: [...new Set(ids)] } });
    for (const { id, used } of allocations) {
      const kept = store.cluster.allocations.get(id);
      if (kept) kept.used = used;
    }
    store.changed();
  }
}
