// A chart of accounts: a bar for each day, week or month, in parts for the largest tenants, or for one tenant's users.

import { cssPercent, h } from "../core/dom.js";
import { rough } from "../core/format.js";

export const DAY_MS = 86_400_000;
/** The style sheet has as many colours, and one for the rest. */
const MAX_NAMED = 7;
/** Twenty years of months. */
const MAX_BARS = 240;
const LABELS = new Intl.DateTimeFormat("en", { month: "short", day: "numeric", timeZone: "UTC" });

export const dayText = (unixMs) => new Date(unixMs).toISOString().slice(0, 10);

export function periodFor({ from, to }) {
  const days = (Date.parse(to) - Date.parse(from)) / DAY_MS;
  return days <= 62 ? "day" : days <= 200 ? "week" : "month";
}

/** The first day of each bar, as the broker names periods. */
function starts(range) {
  const [period, all, at] = [periodFor(range), [], new Date(range.to)];
  if (period === "month") at.setUTCDate(1);
  if (period === "week") at.setUTCDate(at.getUTCDate() - ((at.getUTCDay() + 6) % 7));
  while (all.length < MAX_BARS) {
    all.unshift(dayText(at));
    if (all[0] <= range.from) break;
    if (period === "month") at.setUTCMonth(at.getUTCMonth() - 1);
    else at.setUTCDate(at.getUTCDate() - (period === "week" ? 7 : 1));
  }
  return all;
}

/** `accounts` are the rows of the table, whose order gives the colours, so that both charts have the same. */
export function bars(records, field, request, accounts) {
  const nameOf = (it) => (request.tenant ? it.user : it.tenant);
  const names = accounts
    .filter(({ users }) => Boolean(users) !== Boolean(request.tenant))
    .slice(0, MAX_NAMED)
    .map(nameOf);
  const [periods, others] = [new Map(starts(request).map((day) => [day, Array(MAX_NAMED + 1).fill(0)])), MAX_NAMED];
  for (const record of records) {
    const [parts, at] = [periods.get(record.period), names.indexOf(nameOf(record))];
    if (parts) parts[at < 0 ? others : at] += record[field];
  }
  const total = (parts) => parts.reduce((sum, hours) => sum + hours);
  const [most, days] = [Math.max(...[...periods.values()].map(total)), [...periods.keys()]];
  const label = (at) => names[at] ?? "others";
  const bar = ([day, parts]) =>
    h(
      "div",
      { title: `${day}: ${rough(total(parts))}` },
      parts.map(
        (hours, at) =>
          hours > 0 &&
          h(`i.series-${at}`, {
            title: `${day}, ${label(at)}: ${rough(hours)}`,
            style: { height: cssPercent(hours / most) },
          }),
      ),
    );
  const used = [...Array(MAX_NAMED + 1).keys()].filter((at) => [...periods.values()].some((parts) => parts[at]));
  return [
    h(
      "p.soft",
      used.map((at) => h(`span.dotted.series-${at}`, label(at))),
    ),
    h("div.bars", { dataset: { most: most ? `${rough(most)} a ${periodFor(request)}` : "" } }, [...periods].map(bar)),
    h(
      "p.soft.ends",
      [days[0], days.at(-1)].map((day) => h("span", LABELS.format(new Date(day)))),
    ),
  ];
}
