// The drawer that shows one node, allocation or waiting request, with what the caller can do to it.

import { standing, usage } from "./allocations.js";
import { call, explain } from "./api.js";
import { $, chip, fill, h, meter, opener, say, table } from "./dom.js";
import { causes, placementTable } from "./fit.js";
import * as format from "./format.js";
import { start } from "./queue.js";
import { placementsOf, store } from "./store.js";

const { RESOURCES, duration, pairs } = format;
/** Of a node's allocations. The table of allocations finds the rest. */
const MAX_LISTED = 40;

const facts = (entries) =>
  h(
    "dl",
    Object.entries(entries)
      .filter(([, value]) => value)
      .map(([name, value]) => [h("dt", name), h("dd", value)]),
  );
const tags = (texts) =>
  texts.length > 0 &&
  h(
    "span.chips",
    texts.map((text) => chip("quiet", text)),
  );

function cardRow(node, { id, index, model, memory_bytes, unhealthy, intruders, sharing }) {
  const granted = node.cards.get(id) ?? 0;
  const notes = [
    unhealthy && chip("bad", "unhealthy"),
    intruders.map(({ pid, user, command }) => chip("bad", `no grant: ${command} ${user} pid ${pid}`)),
    sharing &&
      chip(
        "quiet",
        `${format.words(sharing.gpu_sharing_strategy)}, ${sharing.max_shared_clients_per_gpu} clients`,
      ),
  ];
  const name = `${model} ${memory_bytes ? format.size(memory_bytes) : ""}`;
  return [
    `${index}`,
    name,
    [format.percent(granted / 1000), meter("info", granted / 1000)],
    h("span.chips", notes),
  ];
}

function nodeFacts(node, held) {
  const reservedFor = store.queue.reserved.get(node.name);
  const had = Object.entries(RESOURCES).filter(([resource]) => node.capacity[resource]);
  const granted = (resource, part = node.granted[resource], whole = node.capacity[resource]) =>
    h(
      "span",
      `${format.share(resource, part, whole)} granted`,
      meter(part > whole ? "bad" : "info", part / whole),
    );
  const row = (one) => [
    opener("allocation", one.id),
    format.holder(one),
    ...had.map(([resource]) => usage(one, resource)),
    standing(one),
  ];
  return [
    h(
      "div.chips",
      format.states(node).map((state) => chip(format.NODE_TONES[state], state)),
    ),
    facts({
      "Drained for": node.drain_reason,
      "Reserved for": reservedFor && opener("request", reservedFor),
      ...Object.fromEntries(had.map(([resource, name]) => [name, granted(resource)])),
      Resources: tags(pairs(node.capacity.resources)),
      Address: node.address,
      Labels: tags(pairs(node.labels)),
      Images: tags(node.images),
    }),
    h(
      "div",
      node.gpus.length > 0 && [
        h("h3", "GPUs"),
        table(
          ["Card", "Model", "Granted", ""],
          node.gpus.map((card) => cardRow(node, card)),
        ),
      ],
    ),
    h("h3", format.plural(held.length, "allocation")),
    held.length > 0 &&
      table(
        ["Allocation", "Holder", ...had.map(([, name]) => `${name} used`), ""],
        held.slice(0, MAX_LISTED).map(row),
      ),
  ];
}

function allocationFacts(allocation, isLive) {
  const { granted_unix_ms, ttl_ms, walltime_ms, verdicts } = allocation;
  const verdictRow = (verdict) => [
    h("span.whole", verdict.name),
    chip(...format.verdictWords(verdict)),
    `${verdict.message} ${verdict.advice}`,
  ];
  return [
    h(
      "div.chips",
      isLive ? chip("good", "live") : chip("quiet", "ended"),
      format.troubles(allocation).map((it) => chip(...it)),
      format.marks(allocation).map((mark) => chip("quiet", mark)),
      allocation.uncollected && chip("quiet", "not collected yet"),
    ),
    facts({
      "Revoked for": allocation.revoke_reason,
      Holder: format.holder(allocation),
      Granted:
        new Date(granted_unix_ms).toLocaleString() +
        (isLive ? `, ${duration(store.now() - granted_unix_ms)} ago` : ""),
      Waited: allocation.waiting_id && `${duration(allocation.waited_ms)}, as ${allocation.waiting_id}`,
      Lease: ttl_ms ? duration(ttl_ms) : "none",
      Walltime: walltime_ms && duration(walltime_ms),
      ...Object.fromEntries(
        Object.entries(RESOURCES).map(([it, name]) => [`${name} used`, isLive && usage(allocation, it)]),
      ),
      Pools: tags(pairs(allocation.pools)),
      Tags: tags(pairs(allocation.tags)),
    }),
    h("div", allocation.placements.length > 0 && placementTable(allocation.placements)),
    verdicts.length > 0 && [
      h("h3", "Verdicts"),
      table(["Rule", "Status", "Finding"], verdicts.map(verdictRow)),
    ],
  ];
}

function requestFacts(request, isListed) {
  const { place, priority, processes, walltime_ms, queued_unix_ms, wait, rejection, reserved_nodes } = request;
  const reserved = reserved_nodes.slice(0, MAX_LISTED).map((name) => [opener("node", name), " "]);
  const unlisted = reserved_nodes.length - reserved.length;
  return [
    isListed
      ? h("div.chips", chip("good", "waiting"), chip(...format.waitWords(request)))
      : h("p.soft", notListed()),
    facts({
      Holder: format.holder(request),
      "Asks for": format.asked(request),
      Booking: request.booking,
      Processes: processes > 1 && format.count(processes),
      Walltime: walltime_ms && duration(walltime_ms),
      Priority: `${priority}${request.preemptible ? ", preemptible" : ""}`,
      Queued: `${new Date(queued_unix_ms).toLocaleString()}, ${duration(store.now() - queued_unix_ms)} ago`,
      Timeout: wait?.timeout_ms && duration(wait.timeout_ms),
      Tags: tags(pairs(request.tags)),
      ...(isListed && {
        Place: format.count(place),
        "Estimated start": start(request),
        Reserved: reserved.length > 0 && h("span", reserved, unlisted > 0 && `and ${unlisted} more`),
      }),
    }),
    isListed && rejection && [h("h3", "Why it waits"), ...causes(rejection)],
  ];
}

/** A launcher may be told of another tenant's request, which it cannot see. */
function notListed() {
  const { requests, waiting } = store.queue;
  if (requests.length < waiting) return "It has left the queue, or is further back than this page lists.";
  return store.rights.tenant ? "It is not in your tenant's queue." : "It has left the queue.";
}

function mayCancel(request) {
  const { role, user } = store.rights;
  return role === "operator" || (role === "launcher" && (!user || user === request.user));
}

export class Detail {
  /** Those whose usage is in view. */
  allocations = [];
  /** `last` is the allocation or request as it was last seen, for when it has gone. */
  #shown = null;

  constructor() {
    $("close").addEventListener("click", () => $("detail").close());
    $("detail").addEventListener(
      "close",
      () => $("detail").open || ([this.#shown, this.allocations] = [null, []]),
    );
    $("detail").addEventListener(
      "pointerdown",
      ({ clientX }) => clientX < $("detail").offsetLeft && $("detail").close(),
    );
    $("action").addEventListener("submit", (event) => this.#act(event));
    document.addEventListener(
      "click",
      ({ target: { dataset } }) => dataset.kind && this.open(dataset.kind, dataset.key),
    );
  }

  open(kind, key, last) {
    this.#shown = { kind, key, last };
    $("action").reset();
    $("report").hidden = true;
    say($("outcome"), "");
    this.draw();
    if (!$("detail").open) $("detail").showModal();
    $("close").focus();
    this.refreshReport().catch((error) => say($("outcome"), explain(error)));
  }

  draw() {
    if (!this.#shown) return;
    if (this.#shown.kind === "request") return this.#drawRequest();
    const [{ kind, key }, { nodes, allocations }] = [this.#shown, store.cluster];
    const subject = (kind === "node" ? nodes : allocations).get(key);
    say($("detail-title"), kind === "node" ? key : `Allocation ${key}`);
    if (kind === "node") {
      const held = [...allocations.values()].filter((one) =>
        placementsOf(one).some(({ node }) => node === key),
      );
      this.allocations = held.slice(0, MAX_LISTED);
      fill($("facts"), subject ? nodeFacts(subject, held) : h("p.soft", "It has been removed."));
    } else {
      this.allocations = subject ? [subject] : [];
      const last = (this.#shown.last = subject ?? this.#shown.last);
      fill($("facts"), last ? allocationFacts(last, Boolean(subject)) : h("p.soft", "It has ended."));
    }
    const action = kind === "allocation" ? "Revoke" : subject?.drained ? "Undrain" : "Drain";
    this.#offer(action, subject && store.rights.role === "operator");
  }

  #drawRequest() {
    const [shown, { requests, waiting }] = [this.#shown, store.queue];
    const listed = requests.find(({ id }) => id === shown.key);
    const last = (shown.last = listed ?? shown.last);
    this.allocations = [];
    say($("detail-title"), `Request ${shown.key}`);
    fill($("facts"), last ? requestFacts(last, Boolean(listed)) : h("p.soft", notListed()));
    this.#offer("Cancel", last && (listed || requests.length < waiting) && mayCancel(last));
  }

  #offer(action, isAllowed) {
    this.#shown.action = action;
    $("action").hidden = !isAllowed;
    $("why").hidden = action === "Undrain" || action === "Cancel";
    $("how").hidden = action !== "Revoke";
    say($("act"), action === "Cancel" ? "Cancel request" : action);
  }

  /** The frame runs no script, and its own policy lets it load nothing. */
  async refreshReport() {
    const shown = this.#shown;
    if (shown?.kind !== "allocation" || shown.isFinal || shown.last?.verdicts.length === 0) return;
    const report = await call("GetReport", { id: shown.key, with_files: true }).catch((error) =>
      error.code === "not_found" ? null : Promise.reject(error),
    );
    if (shown !== this.#shown) return;
    shown.isFinal = report?.ended ?? true;
    if (!report) return;
    shown.last = report.allocation;
    const [frame, page] = [$("report"), $("report").contentDocument.documentElement];
    // Not under a reader who has unfolded a part of it.
    if (frame.hidden || document.activeElement !== frame) page.innerHTML = report.html;
    frame.hidden = false;
    frame.style.height = `${page.offsetHeight + 2}px`;
    store.changed();
  }

  async #act(event) {
    event.preventDefault();
    const [{ action, key }, reason] = [this.#shown, $("reason").value];
    const bodies = {
      Drain: { node: key, reason },
      Undrain: { node: key },
      Cancel: { id: key },
      Revoke: { id: key, reason, force: $("force").checked },
    };
    try {
      const { allocation_id } = await call(action, bodies[action]);
      $("action").reset();
      say($("outcome"), allocation_id ? `Too late: it has started, as allocation ${allocation_id}.` : "");
    } catch (error) {
      say($("outcome"), explain(error));
    }
  }
}
