// One request that waits or has waited, in the drawer.

import { causes } from "../core/answers.js";
import { call } from "../core/api.js";
import { chip, chips, facts, h } from "../core/dom.js";
import { asked, count, duration, endTone, holder, moment, pairs, waitWords, words } from "../core/format.js";
import { unanswered } from "../core/query.js";
import { estimatedStart, leaver, readQueue } from "../core/queue.js";
import { jobUrl, link, subjectLink } from "../core/route.js";
import { mayChange, store } from "../core/store.js";
import { pastOf, pastTable } from "./past.js";

const MAX_RESERVED = 40;

const past = pastOf("request", "queued", (id) => ({ search: id, types: ["queued", "dequeued", "granted"] }));

function standing(listed, leaving) {
  if (leaving?.allocation)
    return h(
      "p",
      chip("good", "granted"),
      " It has started, as allocation ",
      subjectLink("allocation", leaving.allocation.id),
      ".",
    );
  if (leaving)
    return h("p", chip(endTone(leaving.dequeue_reason), words(leaving.dequeue_reason)), " It has left the queue.");
  return h("div.chips", chip("good", "waiting"), listed && chip(...waitWords(listed)));
}

function requestFacts(request, listed, leaving) {
  const { place, priority, processes, walltime_ms, queued_unix_ms, wait, reserved_nodes, job_id } = request;
  const unlisted = reserved_nodes.length - MAX_RESERVED;
  const reserved = reserved_nodes.slice(0, MAX_RESERVED).map((name) => [subjectLink("node", name), " "]);
  return facts({
    Job: job_id && link(jobUrl(job_id), `job ${job_id}`),
    Holder: holder(request),
    "Asks for": asked(request),
    Booking: request.booking && subjectLink("booking", request.booking),
    Processes: processes > 1 && count(processes),
    Walltime: walltime_ms && duration(walltime_ms),
    Priority: `${priority}${request.preemptible ? ", preemptible" : ""}`,
    Queued: moment(queued_unix_ms),
    Waited: duration(leaving?.allocation?.waited_ms ?? (leaving?.unix_ms ?? store.now()) - queued_unix_ms),
    Timeout: wait?.timeout_ms && duration(wait.timeout_ms),
    Tags: chips(pairs(request.tags)),
    Place: listed && count(place),
    "Estimated start": listed && estimatedStart(request),
    Reserved: reserved.length > 0 && [reserved, unlisted > 0 && `and ${count(unlisted)} more`],
  });
}

async function cancel(id) {
  const { allocation_id } = await call("Cancel", { id });
  return allocation_id ? `Too late: it has started, as allocation ${allocation_id}.` : null;
}

export function requestView(id) {
  const queued = readQueue().requests.find((it) => it.id === id);
  const [title, history] = [`Request ${id}`, past(id, Boolean(queued))];
  const leaving = history.value?.find(leaver);
  const listed = leaving ? null : queued;
  const request = listed ?? history.value?.find(({ waiting }) => waiting)?.waiting;
  if (!request && !leaving) {
    const none = store.caller.rights.tenant
      ? "It is another tenant's, or no longer in the history."
      : "The broker's history has no such request.";
    return { title, body: h("p.soft", history.value ? none : unanswered(history)) };
  }
  const question = request?.job_id
    ? `Cancel request ${id}, and with it all of job ${request.job_id}?`
    : `Cancel request ${id}?`;
  return {
    title,
    body: [
      standing(listed, leaving),
      request && requestFacts(request, listed, leaving),
      listed?.rejection && [h("h3", "Why it waits"), causes(listed.rejection)],
      pastTable(history.value),
    ],
    actions:
      !leaving && mayChange(request)
        ? [{ label: "Cancel request", pending: "Cancelling…", applies: true, question, run: () => cancel(id) }]
        : [],
  };
}
