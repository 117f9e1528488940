// Follows the broker's events, and knows whether the page is live.

import { call, sleep, stream, untilInView } from "./api.js";
import { Cluster, lastSeq, store } from "./store.js";

/** The broker sends a beat every second. */
const SILENCE_MS = 7000;
const RETRY_MS = 1000;
/** Between snapshots, the page rests this many times as long as the last one took. */
const REST_FACTOR = 4;
const LEAST_REST_MS = 2000;
/** Where events do not tell of every grant, the nodes' totals are read again this often. */
const REFRESH_MS = 10_000;
/** A stream that has lasted this long has seen the end of a flood. */
const CALM_MS = 3000;
/** How many earlier events the page starts with, and how many it keeps. */
const RECALLED = 200;
const MAX_EVENTS = 2000;
/** By the name of the browser's error. */
const CAUSES = { TypeError: "it cannot be reached", TimeoutError: "it has stopped answering" };
/** A browser applies this many in a few hundredths of a second. Past it, a snapshot now and then costs both sides less. */
const MAX_EVENTS_A_SECOND = 2000;
/** In events: ten seconds of the fastest stream that is followed. */
const MAX_BEHIND = 10 * MAX_EVENTS_A_SECOND;

function remember(events) {
  if (events.length) store.events = store.events.concat(events).slice(-MAX_EVENTS);
}

/** Tells of each response whether the page cannot keep up, and would show the past as the present. */
function floodGauge() {
  let [second, count] = [0, 0];
  // By the events' own times, since those that gathered during a snapshot arrive all at once.
  const isTooFast = ({ unix_ms }) => {
    [second, count] = [Math.floor(unix_ms / 1000), Math.floor(unix_ms / 1000) === second ? count + 1 : 1];
    return count > MAX_EVENTS_A_SECOND;
  };
  return ({ events, next_seq, beat }) =>
    events.some(isTooFast) || (events.length > 0 && beat.last_seq - next_seq > MAX_BEHIND);
}

export class Follower {
  /** `connecting`, `live`, `flooded`, `unhealthy` or `lost`. */
  state = "connecting";
  cause = "";
  heardAt = null;
  /** Where to resume; without one, it takes a snapshot. */
  #position = null;
  #restMs = LEAST_REST_MS;
  #connection = new AbortController();

  constructor() {
    document.addEventListener("visibilitychange", () => document.hidden && this.#connection.abort());
  }

  /** `greet` runs before each new start. Returns the refusal that only another credential can mend. */
  async run(greet) {
    for (;;) {
      await untilInView();
      try {
        if (this.state !== "live" && this.state !== "flooded") await greet();
        await this.#follow();
      } catch (error) {
        if (error.code === "unauthenticated" || error.code === "permission_denied") return error;
        // Another ledger, or events that are no longer kept.
        if (["failed_precondition", "out_of_range", "data_loss"].includes(error.code)) this.#position = null;
        else if (error.name !== "AbortError") this.#become("lost", CAUSES[error.name] ?? error.message);
        await sleep(RETRY_MS);
      }
    }
  }

  async #follow() {
    this.#connection = new AbortController();
    const [fresh, isFlooded] = [new Cluster(), floodGauge()];
    let began = performance.now();
    const request = { ...(this.#position ?? { snapshot: true, without_queue: true }), beats: true };
    for await (const line of stream("Watch", request, this.#connection, SILENCE_MS)) {
      if (isFlooded(line)) {
        this.#position = null;
        this.#become("flooded");
        return sleep(this.#restMs);
      }
      [store.skewMs, this.heardAt] = [line.beat.unix_ms - Date.now(), line.beat.unix_ms];
      if (line.snapshot) {
        fresh.load(line.snapshot);
        if (!line.snapshot.last) continue;
        this.#restMs = Math.max(LEAST_REST_MS, REST_FACTOR * (performance.now() - began));
        await this.#adopt(fresh, line);
        began = performance.now();
      }
      for (const event of line.events) store.cluster.apply(event);
      remember(line.events);
      this.#position = { ledger_id: line.ledger_id, from_seq: line.next_seq };
      const age = performance.now() - began;
      if (!line.beat.deciding) this.#become("unhealthy");
      else this.#become(this.state === "flooded" && age < CALM_MS ? "flooded" : "live");
      const seesAll = !store.caller.rights.tenant && !store.cluster.isPartial;
      if (!seesAll && age > Math.max(REFRESH_MS, this.#restMs)) {
        this.#position = null;
        return;
      }
    }
    throw new Error("it closed the connection");
  }

  async #adopt(cluster, { ledger_id, next_seq }) {
    const [status, earlier] = await Promise.all([
      call("GetStatus", { leader_only: true }),
      call("ListEvents", { page_size: RECALLED }),
    ]);
    for (const { id, used } of store.cluster.allocations.values()) {
      if (used && cluster.allocations.has(id)) cluster.allocations.get(id).used = used;
    }
    if (ledger_id !== store.ledger) store.events = [];
    Object.assign(store, { cluster, ledger: ledger_id, massSilence: status.mass_silence, isDemo: status.demo });
    remember(earlier.events.filter(({ seq }) => seq > lastSeq() && seq < next_seq).reverse());
  }

  #become(state, cause = "") {
    if (store.isLost && state !== "lost") store.returns++;
    Object.assign(this, { state, cause });
    store.isLost = state === "lost";
    store.changed();
  }
}
