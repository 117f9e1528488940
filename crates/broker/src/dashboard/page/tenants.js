// What each tenant holds beside its quota, its share, and what it has used lately.

import { get } from "./api.js";
import { $, chip, fill, h, meter, say } from "./dom.js";
import { amounts, count, limits, percent, quotaNotes } from "./format.js";
import { memo, store } from "./store.js";

/** Of GPUs if it had any, since those are what is scarce. */
function hours(usage, days) {
  const [name, unit] = usage.gpu_hours_granted ? ["gpu", "GPU"] : ["cpu", "CPU"];
  const [granted, used] = [usage[`${name}_hours_granted`], usage[`${name}_hours_used`]];
  if (!granted) return `Nothing in ${days} days`;
  return `${count(granted)} ${unit}-hours in ${days} days${used ? `, ${percent(used / granted)} used` : ""}`;
}

function row({ tenant: { name, in_force, held, borrowed, share }, usage }, days) {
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
    h("small.soft", hours(usage, days)),
  );
}

export class Tenants {
  #listed = { rows: [], count: 0 };
  #drawn = memo();

  draw() {
    const { rows, count: all, days } = this.#listed;
    this.#drawn([rows], () => {
      say($("tenant-count"), (rows.length < all ? `${count(rows.length)} of ` : "") + count(all));
      const empty = h("li.empty", "No tenant has a quota or has had a grant.");
      fill($("tenant-list"), rows.length ? rows.map((one) => row(one, days)) : empty);
    });
  }

  async refresh() {
    this.#listed = await get("tenants");
    store.changed();
  }
}
