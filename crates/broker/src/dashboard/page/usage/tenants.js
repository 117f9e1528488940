// What each tenant holds now, beside its quota.

import { atLeast, list } from "../core/api.js";
import { $, chip, fill, h, meter, say } from "../core/dom.js";
import { count, joined, percent, share } from "../core/format.js";
import { Query, problem, unanswered } from "../core/query.js";
import { quotaField, quotaNotes } from "../core/quota.js";
import { link, route } from "../core/route.js";
import { memo } from "../core/store.js";

/** The largest shares are found among the first tenants by name. */
const MAX_READ = 5000;
const MAX_LISTED = 200;
const AMOUNTS = ["cpu_millis", "memory_bytes", "gpu_millis", "scratch_bytes", "bandwidth_mbps"];

/** A line for each thing that it holds or has a limit on. */
function holdings(quota, { amounts, pools, allocations }) {
  const own = (map, name) => (Object.hasOwn(map, name) ? map[name] : null);
  const named = (kind, held) =>
    Object.keys({ ...quota[kind], ...held }).map((name) => [
      `${kind}.${name}`,
      own(quota[kind], name),
      own(held, name) ?? 0,
    ]);
  const all = [
    ...AMOUNTS.map((field) => [field, quota[field], amounts[field]]),
    ...named("resources", amounts.resources),
    ...named("pools", pools),
    ["allocations", quota.allocations, allocations],
  ];
  const line = ([field, most, held]) => {
    const [names, unit] = quotaField(field);
    const name = unit(most ?? held) === "1" ? names.replace(/^(allocation|CPU|GPU)s$/, "$1") : names;
    if (most == null) return h("div", `${unit(held)} ${name}`, h("span.soft", "no limit"));
    return h("div", `${share(unit(held), unit(most))} ${name}`, meter(held >= most ? "warn" : "info", held / most));
  };
  return all.filter(([, most, held]) => most != null || held).map(line);
}

function entry({ name, in_force, held, borrowed, share }) {
  const shown = Object.fromEntries([...AMOUNTS, "allocations"].map((field) => [field, null]));
  const [lines, notes] = [holdings(in_force, held), quotaNotes({ ...in_force, ...shown, resources: {}, pools: {} })];
  return h(
    "li",
    h(
      "header",
      link(route.with({ tenant: name }), h("b", name)),
      borrowed.allocations > 0 && chip("warn", `${count(borrowed.allocations)} borrowed`),
      h("span.soft", `share ${percent(share)}`),
    ),
    lines.length ? lines : h("div.soft", "Holds nothing"),
    notes.length > 0 && h("small.soft", joined(notes)),
  );
}

export class Tenants {
  #tenants = new Query((_, signal) => list("ListTenants", {}, "tenants", atLeast(MAX_READ), signal), 2000);
  #drawn = memo();

  draw() {
    const answer = this.#tenants.get();
    this.#drawn([answer.value, answer.error, route.parameters], () => {
      const all = answer.value?.items.filter(({ name }) => name !== "*") ?? [];
      const chosen = all.filter(({ name }) => [name, ""].includes(route.get("tenant")));
      const largest = chosen.sort((a, b) => b.share - a.share).slice(0, MAX_LISTED);
      const isCut = largest.length < all.length;
      say(
        $("tenant-count"),
        `${isCut ? `${count(largest.length)} of ` : ""}${answer.value?.hasMore ? "over " : ""}${count(all.length)}`,
      );
      const empty = h("li.empty", answer.value ? "No tenant has a quota or has had a grant." : unanswered(answer));
      fill($("tenant-list"), answer.value && problem(answer), largest.length ? largest.map(entry) : empty);
    });
  }
}
