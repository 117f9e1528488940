// What the broker answers to a request: where it goes, or what stands in its way.

import { callRaw, explain } from "./api.js";
import { h, table } from "./dom.js";
import { amounts, count, millis, size, words } from "./format.js";
import { quotaField } from "./quota.js";
import { subjectLink } from "./route.js";
import { totalOf } from "./store.js";

/** A gang may have thousands. */
const MAX_PLACEMENTS = 50;
/** The other constraints only hold or do not. */
const UNITS = { cpu: millis, gpu_millis: millis, gpus: count, memory: size, gpu_memory: size, gpu_card_memory: size };
const NAMES = {
  cpu: "CPUs",
  gpus: "whole GPUs",
  gpu_millis: "part of a GPU",
  selector: "labels",
  not_held: "not held whole",
};

export function placementTable(placements) {
  const cards = ({ gpus }) => (gpus.length ? ` (card ${gpus.map(({ index }) => index).join(", ")})` : "");
  const row = (it) => [subjectLink("node", it.node), (amounts(totalOf([it])) || "all of it") + cards(it)];
  const more = placements.length - MAX_PLACEMENTS;
  return [
    placements.length > 0 && table(["Node", "Amounts"], placements.slice(0, MAX_PLACEMENTS).map(row)),
    more > 0 && h("p.soft", `And ${count(more)} more.`),
  ];
}

export function causes({ message, nodes, constraints, near_miss, processes, quota, behind }) {
  const over = ({ name, need, offered }) => {
    const [limit, unit] = quotaField(name);
    return [limit, unit(need), unit(offered)];
  };
  const row = ({ name, nodes_failing, need, best }) => [
    NAMES[name] ?? words(name).replace("gpu", "GPU"),
    `${count(nodes_failing)} of ${count(nodes)}`,
    ...[need, best].map((it) => UNITS[name]?.(it) ?? ""),
  ];
  const failing = constraints.filter((constraint) => constraint.nodes_failing);
  return [
    quota.length > 0 && table(["Quota", "Need", "Left"], quota.map(over)),
    Boolean(behind) && h("p", "It would delay the waiting request ", subjectLink("request", behind), "."),
    processes && h("p", `There is room for ${count(processes.offered)} of ${count(processes.need)} processes.`),
    failing.length > 0 && table(["Constraint", "Nodes failing", "Need", "Best"], failing.map(row)),
    near_miss && h("p", "Closest: ", subjectLink("node", near_miss.node)),
    h("p.soft.lines", message),
  ];
}

/** The fields of a form that describe a request, as the broker reads them. */
export async function parseRequest(fields, signal) {
  return (await callRaw("ParseRequest", fields, signal)).request;
}

/** Marks the field of a form at which `error` lies, if any, and gives the message with that field's label. */
export function blame(form, error) {
  const input = error?.field && form.elements.namedItem(error.field);
  for (const other of form.elements) other.ariaInvalid = other === input || null;
  if (!input) return error && explain(error);
  return input.labels[0].firstChild.textContent.trim() + error.message.slice(error.field.length);
}
