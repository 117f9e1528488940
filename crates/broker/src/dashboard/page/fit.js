// "Would this fit?": a dry run, and why it was rejected.

import { call, callRaw, explain } from "./api.js";
import { $, fill, h, opener, table } from "./dom.js";
import { amounts, count, millis, plural, quotaField, size, words } from "./format.js";
import { totalOf } from "./store.js";

/** A gang may have thousands. */
const MAX_PLACEMENTS = 50;
/** The other constraints only hold or do not. */
const UNITS = {
  cpu: millis,
  gpu_millis: millis,
  gpus: count,
  memory: size,
  gpu_memory: size,
  gpu_card_memory: size,
};

export function placementTable(placements) {
  const cards = ({ gpus }) => (gpus.length ? ` (card ${gpus.map(({ index }) => index).join(", ")})` : "");
  const row = (placement) => [
    opener("node", placement.node),
    amounts(totalOf([placement])) + cards(placement),
  ];
  const more = placements.length - MAX_PLACEMENTS;
  return [
    table(["Node", "Granted"], placements.slice(0, MAX_PLACEMENTS).map(row)),
    more > 0 && h("p.soft", `And ${count(more)} more.`),
  ];
}

/** What stands in a request's way. */
export function causes({ message, nodes, constraints, near_miss, processes, quota, behind }) {
  const over = ({ name, need, offered }) => {
    const [limit, unit] = quotaField(name);
    return [limit, unit(need), unit(offered)];
  };
  const row = ({ name, nodes_failing, need, best }) => [
    words(name),
    `${count(nodes_failing)} of ${count(nodes)}`,
    ...[need, best].map((it) => UNITS[name]?.(it) ?? ""),
  ];
  const failing = constraints.filter((constraint) => constraint.nodes_failing);
  return [
    quota.length > 0 && table(["Quota", "Need", "Left"], quota.map(over)),
    Boolean(behind) && h("p", "It would delay the waiting request ", opener("request", behind), "."),
    processes &&
      h("p", `There is room for ${count(processes.offered)} of ${count(processes.need)} processes.`),
    failing.length > 0 && table(["Constraint", "Nodes failing", "Need", "Best"], failing.map(row)),
    near_miss && h("p", "Closest: ", opener("node", near_miss.node)),
    h("p.soft", message),
  ];
}

function rejected(rejection) {
  const { kind, quota, behind } = rejection;
  const [tone, plain] = kind === "never" ? ["bad", "It would never fit"] : ["warn", "It does not fit now"];
  const verdict = quota.length ? "It is over its quota" : behind ? "It is not its turn" : plain;
  return [h(`p.verdict.${tone}`, verdict), ...causes(rejection)];
}

function granted({ placements }) {
  const nodes = new Set(placements.map(({ node }) => node)).size;
  return [h("p.verdict.good", `It fits, on ${plural(nodes, "node")}`), ...placementTable(placements)];
}

const dryRun = async (form) => call("RequestResources", { ...(await callRaw("ParseRequest", form)), dry_run: true });

export function offerFit() {
  let latest = 0;
  $("fit")
    .querySelector("form")
    .addEventListener("submit", async (event) => {
      event.preventDefault();
      const asked = ++latest;
      const answer = await dryRun(Object.fromEntries(new FormData(event.target))).then(
        ({ allocation, rejection }) => (allocation ? granted(allocation) : rejected(rejection)),
        (error) => h("p.problem", explain(error)),
      );
      if (asked === latest) fill($("answer"), answer);
    });
}
