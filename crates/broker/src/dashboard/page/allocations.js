// The page of live allocations.

import { atLeast, list } from "./core/api.js";
import { $, cell, chip, h, matcher, meter, say } from "./core/dom.js";
import {
  RESOURCES,
  amount,
  count,
  duration,
  holder,
  joined,
  marks,
  measured,
  nodesOf,
  pairs,
  share,
  troubles,
  verdictWords,
} from "./core/format.js";
import { List } from "./core/list.js";
import { Query } from "./core/query.js";
import { route, subjectUrl } from "./core/route.js";
import { memo, placementsOf, store, totalOf } from "./core/store.js";

const HEADS = ["Allocation", "Holder", "Nodes", "Age, lease", "CPUs used", "Memory used", "GPUs used", "Verdict"];
/** A pause between two batches of work is no news. */
const IDLE_SHOWN_MS = 5000;
/** A search for those that are idle reads the usage of this many. */
const MAX_MEASURED = 20_000;
/** In the order of sizes, a GPU counts as this many CPUs: about what comes with one. */
const GPU_OUTWEIGHS = 16;

const isIdle = ({ used }) => used?.idle_ms >= IDLE_SHOWN_MS;

function searchText(allocation) {
  const parts = [
    allocation.id,
    holder(allocation),
    ...pairs(allocation.tags),
    ...placementsOf(allocation).map(({ node }) => node),
  ];
  return [...parts, ...marks(allocation), ...troubles(allocation).map(([, text]) => text)].join(" ").toLowerCase();
}

function weight({ placements }) {
  const { gpu_millis, cpu_millis } = totalOf(placements);
  return gpu_millis * GPU_OUTWEIGHS + cpu_millis;
}

/** Sizes are few, so grouping by them is far quicker than sorting. */
function largestFirst(allocations) {
  const groups = [...Map.groupBy(allocations, (one) => (one.weight ??= weight(one)))];
  return groups.sort((a, b) => b[0] - a[0]).flatMap(([, alike]) => alike);
}

/** Used beside granted, or the grant alone if nothing measures it. */
export function usage(allocation, resource) {
  const [granted, used] = [totalOf(allocation.placements)[resource], allocation.used?.[resource]];
  if (!granted) return used ? h("span", measured(resource, used)) : h("span.soft", "–");
  if (used == null) return h("span", h("span.soft", "? of "), amount(resource, granted));
  return h(
    "span",
    share(measured(resource, used), amount(resource, granted)),
    meter(used > granted ? "warn" : "good", used / granted),
  );
}

export function standing(allocation) {
  const { used, verdicts } = allocation;
  const idle = isIdle(allocation) ? ["warn", `idle ${duration(used.idle_ms)}`] : null;
  const shown = troubles(allocation)[0] ?? idle ?? (verdicts.length ? verdictWords(verdicts[0]) : null);
  return shown ? chip(...shown) : h("span.soft", "–");
}

/** Events carry no usage, so it is asked for, and put in the store. Without ids, that of all. */
export async function readUsage(ids, signal) {
  if (ids?.length === 0) return [];
  const request = { filter: { allocation_ids: ids } };
  const { items: allocations } = await list("ListAllocations", request, "allocations", atLeast(MAX_MEASURED), signal);
  for (const { id, used } of allocations) Object.assign(store.cluster.allocations.get(id) ?? {}, { used });
  return allocations;
}

function cells(allocation) {
  const { id, tenant, user, tags, placements, granted_unix_ms, ttl_ms, walltime_ms } = allocation;
  const processes = placements.reduce((sum, placement) => sum + placement.processes, 0);
  const age = duration(store.now() - granted_unix_ms) + (walltime_ms ? ` of ${duration(walltime_ms)}` : "");
  return [
    cell(h("code", id), pairs(tags).join(" ")),
    cell(tenant, user),
    cell(nodesOf(allocation), joined([...marks(allocation), processes > 1 && `${count(processes)} processes`])),
    cell(age, ttl_ms ? `lease ${duration(ttl_ms)}` : "no lease"),
    Object.keys(RESOURCES).map((resource) => usage(allocation, resource)),
    h("span", standing(allocation)),
  ];
}

export class Allocations {
  #chosen = memo();
  #list = new List($("allocation-list"), {
    heads: HEADS,
    key: ({ id }) => id,
    cells,
    href: ({ id }) => subjectUrl("allocation", id),
  });
  #usage = new Query(
    (ofAll, signal) => readUsage(ofAll ? null : this.#list.visible().map(({ id }) => id), signal),
    1000,
  );

  draw() {
    const [{ cluster }, filter, view] = [store, route.get("q"), $("allocation-view").value];
    const seeksIdle = /\bidle\b/i.test(filter);
    const chosen = this.#chosen(
      [cluster, cluster.allocationChanges, filter, view, seeksIdle && this.#usage.get(true).value],
      () => {
        const matches = matcher(filter);
        let all = [...cluster.allocations.values()];
        if (view === "flagged") all = all.filter(({ id }) => cluster.flagged.has(id));
        if (view === "mine") all = all.filter(({ user }) => user === store.caller.unix_user);
        if (matches) all = all.filter((one) => matches((one.text ??= searchText(one)) + (isIdle(one) ? " idle" : "")));
        if (view === "oldest") return all;
        return view === "newest" ? all.reverse() : largestFirst(all);
      },
    );
    const { size } = cluster.allocations;
    say($("allocation-count"), (chosen.length === size ? "" : `${count(chosen.length)} of `) + count(size));
    this.#list.show(
      chosen,
      size ? "No live allocation matches. The history has those that have ended." : "Nothing is granted.",
    );
    this.#usage.get(seeksIdle);
  }
}
