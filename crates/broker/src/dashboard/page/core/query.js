// An answer of the broker that stays fresh for as long as the page draws it.

import { explain } from "./api.js";
import { h } from "./dom.js";
import { store } from "./store.js";

/** It rests this many times as long as the last answer took, so that an open page costs the broker little. */
const REST_FACTOR = 4;
const LEAST_REST_MS = 500;
/** An answer that has not been drawn for this long is dropped, rather than shown as if it were new. */
const FORGOTTEN_MS = 5000;

export class Query {
  #state = {};

  /** `read` gets the question, a signal that aborts it, and the last answer. */
  constructor(read, periodMs = Infinity) {
    Object.assign(this, { read, periodMs });
  }

  /**
   * The last answer to this question, as `value`, and the `error` if the last try failed. Both are unset at first.
   * A new `version` has it asked again soon.
   */
  get(question, version) {
    const [key, now] = [JSON.stringify([store.ledger, question]), performance.now()];
    if (key !== this.#state.key || (!store.isLost && now - this.#state.drawnAt > FORGOTTEN_MS)) {
      this.#state.asking?.abort();
      this.#state = { key, dueAt: 0 };
    }
    const state = Object.assign(this.#state, { drawnAt: now });
    if (
      !state.asking &&
      !store.isLost &&
      (now >= state.dueAt || (version !== state.version && now >= state.restedAt))
    ) {
      state.version = version;
      this.#ask(state, question);
    }
    return state;
  }

  /** After a change that the page has made itself. */
  refresh() {
    this.#state.asking?.abort();
    this.#state = { ...this.#state, asking: null, dueAt: 0 };
    store.changed();
  }

  async #ask(state, question) {
    const began = performance.now();
    state.asking = new AbortController();
    try {
      [state.value, state.error] = [await this.read(question, state.asking.signal, state.value), null];
    } catch (error) {
      state.error = error;
    }
    const now = performance.now();
    const restedAt = now + Math.max(LEAST_REST_MS, REST_FACTOR * (now - began));
    const periodMs = state.error ? Math.min(this.periodMs, FORGOTTEN_MS) : this.periodMs;
    // The page is drawn at least once a second, and a little early keeps it from missing a turn.
    Object.assign(state, { asking: null, restedAt, dueAt: Math.max(restedAt, began + periodMs - 100) });
    store.changed();
  }
}

/** What stands in for an answer that has not come. */
export const unanswered = ({ error }) => (error ? explain(error) : "Loading…");

/** Says that what is shown is not the latest, unless the whole page says so. */
export const problem = ({ error }) => Boolean(error) && !store.isLost && h("p.problem", explain(error));
