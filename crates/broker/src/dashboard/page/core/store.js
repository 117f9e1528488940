// The page's copy of the ledger: a snapshot, kept up by events.

import { RESOURCES, sortKey, troubles } from "./format.js";

/** It bounds the tab's memory. The nodes' totals count the others too. */
export const MAX_ALLOCATIONS = 200_000;

const granted = (capacity, available, deficit) => capacity - available + (deficit ?? 0);
const nothing = () => ({ cpu_millis: 0, memory_bytes: 0, gpu_millis: 0 });

export function totalOf(placements, total = nothing(), sign = 1) {
  for (const { cpu_millis, memory_bytes, gpus } of placements) {
    total.cpu_millis += sign * cpu_millis;
    total.memory_bytes += sign * memory_bytes;
    for (const card of gpus) total.gpu_millis += sign * card.millis;
  }
  return total;
}

export const placementsOf = ({ placements, companions }) =>
  companions.length ? [...placements, ...companions.map((companion) => companion.placement)] : placements;

export class Cluster {
  /** By name. Each also has `granted`, and `cards`: the thousandths granted of each card, by id. */
  nodes = new Map();
  /** By id, oldest first. */
  allocations = new Map();
  /** By node, the ids of the allocations that have a part of it. */
  #held = new Map();
  #sorted = memo();
  /** Those that are revoked, have an alert or have a finding. */
  flagged = new Set();
  pools = new Map();
  /** By name, with the scheduled drains. */
  bookings = new Map();
  isPartial = false;
  /** Counts of changes, so that a panel sorts and filters only when it must. */
  nodeChanges = 0;
  allocationChanges = 0;
  bookingChanges = 0;

  /** Each has a `host`: its name, less a domain that tells it from no other. */
  get sortedNodes() {
    return this.#sorted([this.nodeChanges], () => {
      const all = [...this.nodes.values()];
      for (const node of all) [node.host, node.sortKey] = [node.name.split(".")[0], node.sortKey ?? sortKey(node.name)];
      const areHosts =
        new Set(all.map(({ host }) => host)).size === all.length && !all.some(({ host }) => /^\d*$/.test(host));
      if (!areHosts) for (const node of all) node.host = node.name;
      return all.sort((a, b) => (a.sortKey < b.sortKey ? -1 : 1));
    });
  }

  /** Oldest first, each with `here`: what it has of that node. */
  allocationsOn(name) {
    const all = [...(this.#held.get(name) ?? [])].map((id) => this.allocations.get(id));
    return all.map((allocation) => ({
      allocation,
      here: placementsOf(allocation).filter(({ node }) => node === name),
    }));
  }

  /** Takes a part of a snapshot, whose totals already count every allocation. */
  load({ nodes, pools, allocations, bookings }) {
    for (const node of nodes) {
      node.granted = nothing();
      for (const name in RESOURCES) {
        node.granted[name] = granted(node.capacity[name], node.available[name], node.deficit?.[name]);
      }
      const present = node.available.gpus.filter((card) => !card.missing);
      node.cards = new Map(present.map((card) => [card.id, 1000 - card.millis]));
      node.granted.gpu_millis = [...node.cards.values()].reduce((sum, millis) => sum + millis, 0);
      node.available = null;
      this.nodes.set(node.name, node);
    }
    for (const { name, capacity, available, deficit } of pools) {
      this.pools.set(name, { capacity, granted: granted(capacity, available, deficit) });
    }
    for (const booking of bookings) this.bookings.set(booking.name, booking);
    allocations.forEach((allocation) => this.#keep(allocation));
    // A snapshot does not say how much is granted of a card that has gone.
    for (const { node, gpus } of allocations.flatMap(placementsOf).filter(({ gpus }) => gpus.length)) {
      const home = this.nodes.get(node);
      for (const { id, millis } of gpus.filter(({ id }) => !home.gpus.some((card) => card.id === id))) {
        home.cards.set(id, (home.cards.get(id) ?? 0) + millis);
        home.granted.gpu_millis += millis;
      }
    }
  }

  apply({ type, node, allocation, pool, judgement, booking }) {
    if (allocation) {
      const old = this.allocations.get(allocation.id);
      if (type === "ended") {
        this.#count(allocation, -1);
        this.#unlist(allocation.id);
        this.allocations.delete(allocation.id);
        this.flagged.delete(allocation.id);
        this.allocationChanges++;
      } else if (old || type === "granted") {
        if (old) this.#count(old, -1);
        this.#count(allocation, 1);
        this.#keep({ ...allocation, used: old?.used });
      }
    } else if (judgement) {
      const [old, { verdict }] = [this.allocations.get(judgement.allocation_id), judgement];
      if (old)
        this.#keep({
          ...old,
          text: null,
          verdicts: old.verdicts.map((it) => (it.name === verdict.name ? verdict : it)),
        });
    } else if (node) {
      const { granted = nothing(), cards = new Map() } = this.nodes.get(node.name) ?? {};
      if (type === "node_removed") this.nodes.delete(node.name);
      else this.nodes.set(node.name, { ...node, granted, cards });
      this.nodeChanges++;
    } else if (booking) {
      if (type === "booking_ended") this.bookings.delete(booking.name);
      else this.bookings.set(booking.name, booking);
      this.bookingChanges++;
    } else if (type === "pool_removed") {
      this.pools.delete(pool.name);
    } else if (pool) {
      this.pools.set(pool.name, { granted: 0, ...this.pools.get(pool.name), capacity: pool.capacity });
    } else if (type.startsWith("mass_silence")) {
      store.massSilence = type === "mass_silence_began";
    }
  }

  #keep(allocation) {
    if (this.allocations.size >= MAX_ALLOCATIONS && !this.allocations.has(allocation.id)) {
      this.isPartial = true;
      return;
    }
    this.#unlist(allocation.id);
    this.allocations.set(allocation.id, allocation);
    for (const { node } of placementsOf(allocation))
      this.#held.set(node, (this.#held.get(node) ?? new Set()).add(allocation.id));
    if (troubles(allocation).length) this.flagged.add(allocation.id);
    else this.flagged.delete(allocation.id);
    this.allocationChanges++;
  }

  #unlist(id) {
    if (this.allocations.has(id))
      for (const { node } of placementsOf(this.allocations.get(id))) this.#held.get(node).delete(id);
  }

  #count(allocation, sign) {
    for (const placement of placementsOf(allocation)) {
      const node = this.nodes.get(placement.node);
      if (!node) continue;
      totalOf([placement], node.granted, sign);
      for (const { id, millis } of placement.gpus) node.cards.set(id, (node.cards.get(id) ?? 0) + sign * millis);
    }
    for (const [name, count] of Object.entries(allocation.pools)) {
      if (this.pools.has(name)) this.pools.get(name).granted += sign * count;
    }
  }
}

export const store = {
  cluster: new Cluster(),
  ledger: null,
  /** The newest, oldest first. */
  events: [],
  caller: null,
  /** Whether the broker is out of touch, and how often it has come back. */
  isLost: false,
  returns: 0,
  massSilence: false,
  isDemo: false,
  /** The broker's clock less the browser's. */
  skewMs: 0,
  now: () => Date.now() + store.skewMs,
  /** Asks for a redraw, soon. */
  changed: () => {},
};

export const lastSeq = () => store.events.at(-1)?.seq ?? 0;
export const isOperator = () => store.caller.rights.role === "operator";
export const isOwn = ({ user }) => user !== "" && user === store.caller.unix_user;

/** Of an allocation, a request, a booking or a job that the caller can see. */
export function mayChange(subject) {
  const { role, user } = store.caller.rights;
  return isOperator() || (role === "launcher" && (!user || user === subject.user));
}

/** Remembers a result until one of the values that it depends on changes. */
export function memo() {
  let [inputs, result] = [null, null];
  return (now, compute) => {
    if (!inputs || now.some((input, at) => input !== inputs[at])) [inputs, result] = [now, compute()];
    return result;
  };
}
