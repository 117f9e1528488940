// The page that searches what has ended: jobs, allocations, and all kept events.

import { atLeast, constant, explain, list as listing } from "./core/api.js";
import { $, cell, chip, h, say } from "./core/dom.js";
import { cause, describe, eventTitle, eventUrl, holdings } from "./core/events.js";
import { clock, count, day, duration, endTone, joined, marks, nodesOf, pairs, words } from "./core/format.js";
import { List } from "./core/list.js";
import { route } from "./core/route.js";
import { store } from "./core/store.js";
import { ENDINGS, jobList } from "./jobs/rows.js";

const PAGE_SIZE = 100;
/** It bounds the tab's memory. A closer search finds the rest. */
const MAX_LISTED = 10_000;

const when = (unixMs) => cell(clock(unixMs), day(unixMs));

function endingCells(event) {
  const { allocation, end_reason, unix_ms } = event;
  const { id, tags, tenant, user, granted_unix_ms, revoke_reason } = allocation;
  return [
    cell(h("code", id), joined([...marks(allocation), ...pairs(tags)])),
    cell(chip(endTone(end_reason), words(end_reason)), revoke_reason || cause(event)),
    cell(tenant, user),
    cell(holdings(allocation), nodesOf(allocation)),
    cell(duration(unix_ms - granted_unix_ms)),
    when(unix_ms),
  ];
}

function eventCells(event) {
  const { subject, note } = describe(event);
  return [when(event.unix_ms), h("span", eventTitle(event)), h("code", subject), cell(note)];
}

const readEvents = (request, signal) => listing("ListEvents", request, "events", atLeast(1), signal);
const eventList = (id, heads, cells) => new List($(id), { heads, key: ({ seq }) => seq, cells, href: eventUrl });

export class History {
  #kinds = {
    jobs: {
      list: jobList($("past-jobs")),
      read: (request, signal) => {
        const states = (ENDINGS.includes(route.get("state")) ? [route.get("state")] : ENDINGS).map(
          constant("JOB_STATE"),
        );
        return listing("ListJobs", { ...request, states, newest_first: true }, "jobs", atLeast(1), signal);
      },
    },
    allocations: {
      list: eventList("past-allocations", ["Allocation", "Ending", "Holder", "Held", "For", "Ended"], endingCells),
      read: (request, signal) => readEvents({ ...request, types: ["EVENT_TYPE_ENDED"] }, signal),
    },
    events: {
      list: eventList("past-events", ["Time", "Event", "Of", "Details"], eventCells),
      read: readEvents,
    },
  };
  /** The search that is shown, and how far it has come. */
  #found = {};

  constructor() {
    $("history-state").append(...ENDINGS.map((value) => h("option", { value }, words(value))));
    $("history-again").addEventListener("click", () => this.enter());
    for (const { list } of Object.values(this.#kinds)) list.element.addEventListener("scroll", () => store.changed());
  }

  /** It is not kept up, since a search may go through a million events. */
  enter() {
    this.#found.key = null;
    store.changed();
  }

  draw() {
    const name = Object.hasOwn(this.#kinds, route.get("of")) ? route.get("of") : "jobs";
    const [{ list, read }, search] = [this.#kinds[name], route.get("q")];
    const key = JSON.stringify([store.ledger, name, search, route.get("state")]);
    if (key !== this.#found.key) {
      this.#found.reading?.abort();
      this.#found = { key, items: [], token: "", at: store.now() };
      list.element.scrollTop = 0;
    }
    for (const [other, { list }] of Object.entries(this.#kinds)) list.element.parentElement.hidden = other !== name;
    for (const tab of $("history-tabs").children) {
      Object.assign(tab, {
        href: route.with({ of: tab.dataset.of, state: null }),
        ariaCurrent: tab.dataset.of === name,
      });
    }
    $("history-search").placeholder =
      name === "jobs" ? "Id, name, user, tag or ending" : "Id, user, tag, node or cause";
    $("history-state").hidden = name !== "jobs";
    const { items, token, error, at, isWhole, reading } = this.#found;
    list.show(items, error ? "" : isWhole ? `No ${name === "events" ? "" : "ended "}${name} found.` : "Searching…");
    const wantsMore = !isWhole && !error && items.length < MAX_LISTED && list.isNearEnd();
    if (wantsMore && !reading) this.#readOn(this.#found, read, { search, page_size: PAGE_SIZE, page_token: token });
    const extent = isWhole
      ? "in all"
      : wantsMore
        ? "so far; searching"
        : items.length < MAX_LISTED
          ? "so far"
          : "of more; search closer";
    say($("history-note"), error ? explain(error) : `${count(items.length)} ${extent}, as of ${clock(at)}`);
    $("history-note").className = error ? "problem" : "soft";
  }

  async #readOn(found, read, request) {
    found.reading = new AbortController();
    try {
      const { items, token } = await read(request, found.reading.signal);
      Object.assign(found, { items: found.items.concat(items), token, isWhole: !token });
    } catch (error) {
      found.error = error;
    }
    found.reading = null;
    store.changed();
  }
}
