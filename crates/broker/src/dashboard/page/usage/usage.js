// The page of accounts: what tenants and their users were granted, and used, over a period.

import { atLeast, constant, list } from "../core/api.js";
import { $, cell, fill, h, meter, say } from "../core/dom.js";
import { count, percent, rough } from "../core/format.js";
import { List } from "../core/list.js";
import { Query, unanswered } from "../core/query.js";
import { link, route } from "../core/route.js";
import { memo, store } from "../core/store.js";
import { DAY_MS, bars, dayText, periodFor } from "./bars.js";

/** Of records. One tenant, or a shorter period, has fewer. */
const MAX_READ = 20_000;
/** Each reading has the broker write the latest use to its journal. */
const PERIOD_MS = 30_000;
const SUMMED = ["cpu_hours_granted", "cpu_hours_used", "gpu_hours_granted", "gpu_hours_used", "grants"];
const UNITS = { cpu: "CPU-hours", gpu: "GPU-hours" };
const HEADS = ["Tenant, user", "CPU-hours", "Used", "GPU-hours", "Used", "Grants"];

/** The first and the last day, in UTC as the broker's accounts are. */
function range() {
  const [now, today] = [store.now(), new Date(store.now())];
  const monthStart = (back) => Date.UTC(today.getUTCFullYear(), today.getUTCMonth() - back);
  const named = {
    month: [monthStart(0), now],
    "last-month": [monthStart(1), monthStart(0) - 1],
    year: [monthStart(11), now],
  };
  const period = $("usage-period").value;
  const [from, to] = (named[period] ?? [now - ((Number(period) || 7) - 1) * DAY_MS, now]).map(dayText);
  return { from: route.get("from") || from, to: route.get("to") || to };
}

const sum = (records) =>
  Object.fromEntries(SUMMED.map((name) => [name, records.reduce((all, it) => all + it[name], 0)]));
const largestFirst = (a, b) => b.gpu_hours_granted - a.gpu_hours_granted || b.cpu_hours_granted - a.cpu_hours_granted;

/** Each tenant's sums, followed by its users'. */
function accounts(records) {
  const tenants = [...Map.groupBy(records, ({ tenant }) => tenant)].map(([tenant, users]) => ({
    tenant,
    users,
    ...sum(users),
  }));
  return tenants.sort(largestFirst).flatMap((tenant) => [tenant, ...tenant.users.toSorted(largestFirst)]);
}

const reader = (more) => (request, signal) =>
  list("GetUsage", { ...request, ...more(request) }, "records", atLeast(MAX_READ), signal);

export class Usage {
  #accounts = new Query(
    reader(() => ({ by_user: true })),
    PERIOD_MS,
  );
  #series = new Query(
    reader((it) => ({ by_user: it.tenant !== "", period: constant("PERIOD")(periodFor(it)) })),
    PERIOD_MS,
  );
  #summed = memo();
  #charted = memo();
  #total = null;
  #list = new List($("account-list"), {
    heads: HEADS,
    key: ({ tenant, user }) => JSON.stringify([tenant, user]),
    cells: (account) => this.#cells(account),
    href: ({ tenant }) => route.with({ tenant }),
  });

  constructor() {
    $("usage-period").addEventListener("input", () =>
      route.set({ from: null, to: null, period: $("usage-period").value }),
    );
    for (const name of ["from", "to"]) {
      $(`usage-${name}`).addEventListener("change", ({ target }) =>
        route.set({ ...range(), [name]: target.value, period: "custom" }),
      );
    }
  }

  draw() {
    const request = { ...range(), tenant: route.get("tenant") };
    for (const name of ["from", "to"])
      if (document.activeElement !== $(`usage-${name}`)) $(`usage-${name}`).value = request[name];
    const [answer, series] = [this.#accounts.get(request), this.#series.get(request)];
    const records = answer.value?.items;
    const rows = this.#summed([records], () => {
      this.#total = sum(records ?? []);
      return accounts(records ?? []);
    });
    fill(
      $("usage-title"),
      "Usage",
      request.tenant && [` of ${request.tenant} `, link(route.with({ tenant: null }), h("small", "Show all"))],
    );
    const isCut = answer.value?.hasMore || series.value?.hasMore;
    const cut = `These are only the first ${count(MAX_READ)} accounts. Choose a tenant or a shorter period.`;
    say($("usage-problem"), answer.error && !store.isLost ? unanswered(answer) : isCut ? cut : "");
    this.#list.show(rows, records ? "Nothing was granted in this period." : unanswered(answer));
    this.#charted([records, series.value], () => {
      const chart = ([unit, name]) => {
        const [granted, used] = [this.#total[`${unit}_hours_granted`], this.#total[`${unit}_hours_used`]];
        return h(
          "section.card.chart",
          h(
            "header",
            h("h2", `${name} granted`),
            used > 0 && h("span.soft", `${percent(used / granted)} used`),
            h("strong", records ? rough(granted) : "–"),
          ),
          series.value && bars(series.value.items, `${unit}_hours_granted`, request, rows),
        );
      };
      fill($("usage-charts"), Object.entries(UNITS).map(chart));
    });
  }

  #cells(account) {
    const hours = (unit) => {
      const [granted, used] = [account[`${unit}_hours_granted`], account[`${unit}_hours_used`]];
      if (!granted) return [h("span.soft", "–"), h("span")];
      const share = meter(account.users ? "info" : "quiet", granted / this.#total[`${unit}_hours_granted`]);
      return [
        h("span", rough(granted), share),
        used ? cell(rough(used), percent(used / granted)) : h("span.soft", "–"),
      ];
    };
    const name = account.users ? h("b", account.tenant) : h("span.member", account.user);
    return [name, Object.keys(UNITS).map(hours), h("span", count(account.grants))];
  }
}
