// The end of one attempt's log, as it grows.

import { Refusal, bytesOf, explain, sleep, stream, untilInView } from "../core/api.js";
import { $, say } from "../core/dom.js";
import { roughSize } from "../core/format.js";
import { store } from "../core/store.js";

/** What is read of a long log, and about what is kept. `allot logs` has the rest. */
const LAST_BYTES = 256 * 1024;
/** After this much on one stream it rests, and then skips to the end, so that no task can flood the page. */
const BYTES_BETWEEN_RESTS = 4 * LAST_BYTES;
const REST_MS = 1000;
/** A terminal's colours and cursor movements. */
const ESCAPES = /\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))/g;

/** A progress bar writes its line again after each carriage return. */
const lastWritten = (line) => line.slice(line.lastIndexOf("\r", line.replace(/\r$/, "").length - 1) + 1);
const shown = (text) =>
  text
    .split("\n")
    .map((line) => lastWritten(line).replace("\r", ""))
    .join("\n")
    .replace(ESCAPES, "");

export class Log {
  #key = null;
  #connection = null;

  constructor() {
    document.addEventListener("visibilitychange", () => document.hidden && this.#connection?.abort());
  }

  /** `attempt` has the job's `id`, the task's `index` and the `attempt`'s number. Null shows none. */
  show(attempt, isArray) {
    const key = attempt && JSON.stringify([store.ledger, attempt]);
    if (key === this.#key) return;
    this.#key = key;
    this.#connection?.abort();
    $("log-box").hidden = !attempt;
    if (!attempt) return;
    say($("log-command"), `allot logs ${attempt.id}${isArray ? `_${attempt.index}` : ""} --attempt ${attempt.attempt}`);
    say($("log-title"), `Log of attempt ${attempt.attempt}`);
    this.#follow(attempt);
  }

  async #follow(attempt) {
    const [view, decoder] = [$("log"), new TextDecoder()];
    // Whole lines are only ever added, so a selection in them lasts. The last node is the line that is not whole yet.
    const open = new Text();
    let [offset, rest] = [0, ""];
    const add = (text) => {
      const isAtEnd = view.scrollTop + view.clientHeight >= view.scrollHeight - 4;
      const all = rest + text;
      const end = all.lastIndexOf("\n") + 1;
      if (end) open.before(shown(all.slice(0, end)));
      rest = lastWritten(all.slice(end)).slice(-LAST_BYTES);
      open.data = shown(rest);
      let excess = view.textContent.length - 2 * LAST_BYTES;
      if (excess > 0) view.className = "cut";
      for (; excess > 0 && view.firstChild !== open; view.firstChild.remove()) excess -= view.firstChild.length;
      if (isAtEnd) view.scrollTop = view.scrollHeight;
    };
    const tell = (tone, text) => Object.assign($("log-state"), { className: `toned ${tone}`, textContent: text });
    view.replaceChildren(open);
    view.className = "";
    tell("quiet", "Loading…");
    while (open.isConnected && this.#key) {
      const connection = (this.#connection = new AbortController());
      try {
        let taken = 0;
        tell("info", "Following");
        for await (const piece of stream(
          "ReadLog",
          { ...attempt, offset, follow: true, last_bytes: LAST_BYTES },
          connection,
        )) {
          const bytes = bytesOf(piece.data);
          if (piece.offset > offset) add(`${rest && "\n"}[${roughSize(piece.offset - offset)} left out]\n`);
          add(decoder.decode(bytes, { stream: true }));
          offset = piece.offset + bytes.length;
          if ((taken += bytes.length) > BYTES_BETWEEN_RESTS) break;
        }
        if (taken <= BYTES_BETWEEN_RESTS) return tell("quiet", offset ? "Ended" : "It printed nothing");
      } catch (error) {
        if (error.name !== "AbortError") tell("bad", explain(error));
        if (error instanceof Refusal && error.code !== "unavailable") return;
      }
      await sleep(REST_MS);
      await untilInView();
    }
  }
}
