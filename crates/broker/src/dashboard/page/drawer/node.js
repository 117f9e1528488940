// One node, in the drawer.

import { standing } from "../allocations.js";
import { call } from "../core/api.js";
import { $, chip, chips, facts, h, meter, table } from "../core/dom.js";
import {
  NODE_TONES,
  RESOURCES,
  amount,
  count,
  duration,
  holder,
  millis,
  pairs,
  plural,
  share,
  size,
  states,
  words,
  nodeNames,
} from "../core/format.js";
import { readQueue } from "../core/queue.js";
import { link, subjectLink, url } from "../core/route.js";
import { isOperator, store, totalOf } from "../core/store.js";

/** Of its allocations. */
const MAX_LISTED = 200;

function cardRow(node, { id, index, model, memory_bytes, unhealthy, intruders, sharing }) {
  const granted = node.cards.get(id) ?? 0;
  const notes = [
    unhealthy && chip("bad", "unhealthy"),
    intruders.map(({ pid, user, command }) => chip("bad", `no grant: ${command} ${user} pid ${pid}`)),
    sharing &&
      chip("quiet", `${words(sharing.gpu_sharing_strategy)}, up to ${sharing.max_shared_clients_per_gpu} clients`),
  ];
  return [
    `${index}`,
    `${model} ${memory_bytes ? size(memory_bytes) : ""}`,
    [millis(granted), meter("info", granted / 1000)],
    h("span.chips", notes),
  ];
}

function heldTable(node, had) {
  const held = store.cluster.allocationsOn(node.name);
  const row = ({ allocation, here }) => {
    const { id, granted_unix_ms, walltime_ms, placements } = allocation;
    const nodes = nodeNames(placements).length;
    return [
      [subjectLink("allocation", id), nodes > 1 && h("small.soft", `one of ${count(nodes)} nodes`)],
      holder(allocation),
      ...had.map(([resource]) => (totalOf(here)[resource] ? amount(resource, totalOf(here)[resource]) : "–")),
      walltime_ms ? duration(granted_unix_ms + walltime_ms - store.now()) : "–",
      standing(allocation),
    ];
  };
  const heads = ["Allocation", "Holder", ...had.map(([, name]) => `${name} here`), "Time left", ""];
  const { tenant } = store.caller.rights;
  return [
    h("h3", plural(held.length, "allocation"), tenant && ` of ${tenant}`),
    held.length > 0 && table(heads, held.slice(0, MAX_LISTED).map(row)),
    held.length > MAX_LISTED &&
      h("p", `These are the first ${MAX_LISTED}. `, link(url("allocations", { q: node.name }), "See all")),
  ];
}

function body(node) {
  const reservedFor = readQueue().reserved.get(node.name);
  const had = Object.entries(RESOURCES).filter(([resource]) => node.capacity[resource]);
  const granted = (resource, part = node.granted[resource], whole = node.capacity[resource]) => [
    `${share(amount(resource, part), amount(resource, whole))} granted`,
    meter(part > whole ? "bad" : "info", part / whole),
  ];
  return [
    h(
      "div.chips",
      states(node).map((state) => chip(NODE_TONES[state], state)),
    ),
    facts({
      "Drained for": node.drain_reason,
      "Reserved for": reservedFor && subjectLink("request", reservedFor),
      ...Object.fromEntries(had.map(([resource, name]) => [name, granted(resource)])),
      Resources: chips(pairs(node.capacity.resources)),
      Address: node.address,
      Labels: chips(pairs(node.labels)),
      Images: chips(node.images),
      "See also": [
        link(url("timeline", { q: node.name }), "Timeline"),
        " · ",
        link(url("history", { of: "events", q: node.name }), "History"),
      ],
    }),
    node.gpus.length > 0 && [
      h("h3", "GPUs"),
      table(
        ["Card", "Model", "Granted", ""],
        node.gpus.map((card) => cardRow(node, card)),
      ),
    ],
    heldTable(node, had),
  ];
}

export function nodeView(name) {
  const node = store.cluster.nodes.get(name);
  if (!node) return { title: name, body: h("p.soft", "The broker has no such node.") };
  const actions = [
    {
      label: "Drain",
      pending: "Draining…",
      applies: !node.drained,
      run: () => call("Drain", { node: name, reason: $("reason").value }),
    },
    { label: "Undrain", pending: "Undraining…", applies: node.drained, run: () => call("Undrain", { node: name }) },
  ];
  return { title: name, body: body(node), fields: ["reason"], actions: isOperator() ? actions : [] };
}
