// One allocation, live or ended, in the drawer.

import { readUsage, usage } from "../allocations.js";
import { placementTable } from "../core/answers.js";
import { call } from "../core/api.js";
import { $, chip, chips, facts, h, table } from "../core/dom.js";
import {
  RESOURCES,
  duration,
  endTone,
  holder,
  joined,
  marks,
  moment,
  pairs,
  troubles,
  verdictWords,
  words,
} from "../core/format.js";
import { cause } from "../core/events.js";
import { Query, unanswered } from "../core/query.js";
import { jobUrl, link } from "../core/route.js";
import { isOperator, store } from "../core/store.js";
import { pastOf, pastTable } from "./past.js";

const past = pastOf("allocation", "granted", (id) => ({ filter: { allocation_ids: [id] } }));
/** The store lacks usage, and on a very large or busy cluster, some allocations. */
const listing = new Query((id, signal) => readUsage([id], signal), 1000);

function body(allocation, ending, events) {
  const { granted_unix_ms, ttl_ms, walltime_ms, job_id } = allocation;
  // A rule may judge after the ending.
  const latest = (verdict) =>
    events?.find(({ judgement }) => judgement?.verdict.name === verdict.name)?.judgement.verdict ?? verdict;
  const verdicts = allocation.verdicts.map(latest);
  const verdictRow = (it) => [it.name, chip(...verdictWords(it)), h("span.prose", `${it.message} ${it.advice}`)];
  const revocation = ["revoked", "preempted"].includes(ending?.end_reason)
    ? events.find(({ type }) => type === "revoked")
    : null;
  const held = duration((ending?.unix_ms ?? store.now()) - granted_unix_ms);
  return [
    h(
      "div.chips",
      ending ? chip(endTone(ending.end_reason), `ended: ${words(ending.end_reason)}`) : chip("good", "live"),
      troubles({ ...allocation, verdicts }).map((it) => chip(...it)),
      marks({ ...allocation, job_id: 0 }).map((mark) => chip("quiet", mark)),
      allocation.uncollected && chip("quiet", "not collected yet"),
    ),
    facts({
      "Revoked for": allocation.revoke_reason,
      Job: job_id && link(jobUrl(job_id), `job ${job_id}`),
      Holder: holder(allocation),
      Granted: moment(granted_unix_ms) + (ending ? "" : `, ${held} ago`),
      Ended:
        ending &&
        joined(
          [`${moment(ending.unix_ms)}, after ${held}: ${words(ending.end_reason)}`, cause(revocation ?? ending)],
          ", ",
        ),
      Waited: allocation.waiting_id && `${duration(allocation.waited_ms)}, as ${allocation.waiting_id}`,
      Lease: ttl_ms ? duration(ttl_ms) : "none",
      Walltime: walltime_ms && duration(walltime_ms),
      ...Object.fromEntries(
        Object.entries(RESOURCES).map(([it, name]) => [`${name} used`, !ending && usage(allocation, it)]),
      ),
      Pools: chips(pairs(allocation.pools)),
      Tags: chips(pairs(allocation.tags)),
    }),
    placementTable(allocation.placements),
    verdicts.length > 0 && [h("h3", "Verdicts"), table(["Rule", "Status", "Finding"], verdicts.map(verdictRow))],
    pastTable(events),
  ];
}

export function allocationView(id) {
  const [title, history] = [`Allocation ${id}`, past(id, store.cluster.allocations.has(id))];
  const ending = history.value?.find(({ type }) => type === "ended");
  const listed = ending ? null : listing.get(id).value?.[0];
  const allocation = ending?.allocation ?? store.cluster.allocations.get(id) ?? listed;
  if (!allocation) {
    const none = "It is neither live nor in the history that the broker keeps, as far as you may see.";
    return { title, body: h("p.soft", history.value ? none : unanswered(history)) };
  }
  const revoke = {
    label: "Revoke",
    pending: "Revoking…",
    applies: !allocation.revoked || $("force").checked,
    question: $("force").checked
      ? `Free ${id} at once? Its resources go to others, whether or not its work has stopped.`
      : `Revoke ${id}? Its holder is told to stop the work.`,
    run: () => call("Revoke", { id, reason: $("reason").value, force: $("force").checked }),
  };
  return {
    title,
    body: body(allocation, ending, history.value),
    fields: ["reason", "force"],
    actions: isOperator() && !ending ? [revoke] : [],
    report: allocation.verdicts.length > 0 && id,
  };
}
