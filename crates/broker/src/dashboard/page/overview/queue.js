// The table of waiting requests.

import { $, cell, chip, h, matcher, say } from "../core/dom.js";
import { asked, count, duration, holder, joined, marks, pairs, plural, waitWords } from "../core/format.js";
import { List } from "../core/list.js";
import { unanswered } from "../core/query.js";
import { estimatedStart, readQueue } from "../core/queue.js";
import { route, subjectUrl } from "../core/route.js";
import { store } from "../core/store.js";

const HEADS = ["Place", "Request", "Holder", "Asks for", "Waited", "Waits", "Estimated start"];

function searchText(request) {
  const { id, tags, reserved_nodes } = request;
  const parts = [id, holder(request), ...pairs(tags), ...marks(request), waitWords(request)[1], ...reserved_nodes];
  return parts.join(" ").toLowerCase();
}

function cells(request) {
  const { id, place, tenant, user, tags, priority, processes, walltime_ms, rejection, reserved_nodes } = request;
  const terms = [
    walltime_ms ? `for ${duration(walltime_ms)}` : "no walltime",
    processes > 1 && `${count(processes)} processes`,
    priority && `priority ${priority}`,
    ...marks(request),
  ];
  const timeout = request.wait?.timeout_ms;
  return [
    h("span.soft", count(place)),
    cell(h("code", id), pairs(tags).join(" ")),
    cell(tenant, user),
    cell(asked(request), joined(terms)),
    cell(duration(store.now() - request.queued_unix_ms), timeout != null && `of ${duration(timeout)}`),
    h("span", { title: rejection?.message ?? "" }, chip(...waitWords(request))),
    h(
      "span",
      h(request.estimated_start_unix_ms == null ? "span.soft" : "span", estimatedStart(request)),
      reserved_nodes.length > 0 && h("small.reserved", `${plural(reserved_nodes.length, "node")} reserved`),
    ),
  ];
}

export class Queue {
  #list = new List($("queue-list"), {
    heads: HEADS,
    key: ({ id }) => id,
    cells,
    href: ({ id }) => subjectUrl("request", id),
  });

  draw() {
    const [{ answer, requests, waiting }, matches] = [readQueue(), matcher(route.get("queue"))];
    const chosen = matches ? requests.filter((one) => matches((one.text ??= searchText(one)))) : requests;
    const isCut = requests.length > 0 && requests.length < waiting;
    const part = matches || isCut ? `${count(chosen.length)} of ` : "";
    say($("queue-count"), answer.value ? part + count(waiting) : "");
    const note = isCut ? `Only the first ${count(requests.length)}; allot queue has the rest` : "";
    say($("queue-rest"), answer.error && !store.isLost ? unanswered(answer) : note);
    this.#list.show(
      chosen,
      !answer.value ? unanswered(answer) : waiting ? "No request here matches." : "Nothing is waiting.",
    );
  }
}
