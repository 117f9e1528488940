// The newest events.

import { $, h, matcher } from "../core/dom.js";
import { describe, eventTitle, eventUrl } from "../core/events.js";
import { clock } from "../core/format.js";
import { List } from "../core/list.js";
import { route, url } from "../core/route.js";
import { memo, store } from "../core/store.js";

function cells(event) {
  const { subject, note } = describe(event);
  return [
    h("span", eventTitle(event), " ", h("code", subject)),
    h("small", clock(event.unix_ms)),
    h("small", { title: note }, note),
  ];
}

function isOfKind(event, kind) {
  if (kind === "trouble") return ["warn", "bad"].includes(describe(event).tone);
  return kind === "waiting" || kind === "job" ? event[kind] : event.type.startsWith(kind);
}

export class Feed {
  #chosen = memo();
  #list = new List($("event-list"), { key: ({ seq }) => seq, cells, href: eventUrl });

  draw() {
    const [filter, kind] = [route.get("events"), $("event-kind").value];
    const chosen = this.#chosen([store.events, filter, kind], () => {
      const matches = matcher(filter);
      return store.events.filter((it) => isOfKind(it, kind) && (!matches || matches(describe(it).text))).reverse();
    });
    $("older-events").href = url("history", { of: "events", q: filter });
    this.#list.show(chosen, store.events.length ? "No recent event matches." : "Nothing has happened yet.");
  }
}
