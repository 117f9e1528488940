// What each tenant holds beside its quota, its share, and what it has used lately.

import { list } from "./api.js";
import { $, chip, fill, h, meter, say } from "./dom.js";
import { amounts, count, limits, percent, quotaNotes } from "./format.js";
import { memo, store } from "./store.js";

/** Today and the days before it, whose usage is shown. */
const DAYS = 7;
/** The largest shares are found among the first tenants by name. */
const MAX_READ = 5000;
const MAX_LISTED = 200;

/** Of GPUs if it had any, since those are what is scarce. */
function hours(usage) {
  const [name, unit] = usage.gpu_hours_granted ? ["gpu", "GPU"] : ["cpu", "CPU"];
  const [granted, used] = [usage[`${name}_hours_granted`], usage[`${name}_hours_used`]];
  if (!granted) return `Nothing in ${DAYS} days`;
  return `${count(granted)} ${unit}-hours in ${DAYS} days${used ? `, ${percent(used / granted)} used` : ""}`;
}

function row({ tenant: { name, in_force, held, borrowed, share }, usage }) {
  const limit = ({ text, fraction }) => h("div", text, meter(fraction >= 1 ? "warn" : "info", fraction));
  const [bounds, weight] = [limits(in_force, held), in_force.weight ?? 1];
  const { per_user, booked, max_booking_ms } = in_force;
  return h(
    "li",
    h(
      "header",
      h("b", name),
      borrowed.allocations > 0 && chip("warn", `${count(borrowed.allocations)} borrowed`),
      h("span.soft", `share ${percent(share)}${weight === 1 ? "" : `, weight ${weight}`}`),
    ),
    bounds.length ? bounds.map(limit) : h("div", amounts(held.amounts) || "Holds no CPUs or GPUs"),
    quotaNotes({ per_user, booked, max_booking_ms }).map((note) => h("div.soft", note)),
    h("small.soft", hours(usage)),
  );
}

export class Tenants {
  #listed = { rows: [], count: 0 };
  #drawn = memo();

  draw() {
    const { rows, count: all } = this.#listed;
    this.#drawn([rows], () => {
      say($("tenant-count"), (rows.length < all ? `${count(rows.length)} of ` : "") + count(all));
      const empty = h("li.empty", "No tenant has a quota or has had a grant.");
      fill($("tenant-list"), rows.length ? rows.map(row) : empty);
    });
  }

  async refresh() {
    const from = new Date(store.now() - (DAYS - 1) * 86_400_000).toISOString().slice(0, 10);
    const all = (await list("ListTenants", {}, "tenants", MAX_READ)).filter(({ name }) => name !== "*");
    const usage = new Map((await list("GetUsage", { from, rough: true }, "records", MAX_READ)).map((it) => [it.tenant, it]));
    const largest = all.toSorted((a, b) => b.share - a.share).slice(0, MAX_LISTED);
    this.#listed = { rows: largest.map((tenant) => ({ tenant, usage: usage.get(tenant.name) ?? {} })), count: all.length };
    store.changed();
  }
}
