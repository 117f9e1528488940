// Events, in words.

import { h } from "./dom.js";
import {
  amounts,
  asked,
  dayAndTime,
  duration,
  endTone,
  holder,
  joined,
  marks,
  nodesOf,
  pairs,
  rough,
  verdictWords,
  words,
} from "./format.js";
import { quotaNotes } from "./quota.js";
import { jobUrl, subjectUrl } from "./route.js";
import { placementsOf, totalOf } from "./store.js";

/** A booking may name a thousand. */
const MAX_USERS_NAMED = 4;
const TONES = {
  granted: "info",
  resized: "info",
  revoked: "bad",
  node_joined: "good",
  node_ready: "good",
  node_suspect: "warn",
  node_rebooted: "warn",
  node_drained: "warn",
  node_lost: "bad",
  mass_silence_began: "bad",
  booked: "info",
  booking_started: "info",
  booking_moved: "warn",
  job_submitted: "info",
  attempt_started: "info",
};

export const JOB_TONES = {
  succeeded: "good",
  failed: "bad",
  out_of_memory: "bad",
  timed_out: "warn",
  node_failed: "warn",
  preempted: "warn",
  cancelled: "quiet",
  running: "info",
  pending: "idle",
};

/** What an allocation or a booking has. */
export const holdings = ({ placements, pools }) =>
  joined([amounts(totalOf(placements)), ...pairs(pools), placements.some((it) => it.exclusive) && "exclusive"], ", ");

export function bookedFor({ tenant, user, users, whole_tenant }) {
  if (whole_tenant) return `all of ${tenant}`;
  const all = [...new Set([user, ...users])].filter(Boolean);
  const more = all.length > MAX_USERS_NAMED ? ` +${all.length - MAX_USERS_NAMED}` : "";
  return holder({ tenant, user: all.slice(0, MAX_USERS_NAMED).join(", ") }) + more;
}

const where = (subject) => (subject.placements.length ? ` on ${nodesOf(subject)}` : "");

export const bookedWhat = (booking) =>
  booking.drain
    ? joined([`drain of ${nodesOf(booking)}`, booking.drain_reason], ": ")
    : `${holdings(booking)}${where(booking)} for ${bookedFor(booking)}`;

export const bookedWhen = ({ from_unix_ms, until_unix_ms }) =>
  `${dayAndTime(from_unix_ms)} until ${until_unix_ms == null ? "undrained" : dayAndTime(until_unix_ms)}`;

/** The job's events, and not the allocation's, say who did that. */
const isStoppedWithTask = (end_reason, allocation) => end_reason === "revoked" && !allocation.revoked;

/** Who caused it. Of some endings the event names only the holder or the node that reported them. */
export function cause({ type, end_reason, allocation, actor }) {
  if (isStoppedWithTask(end_reason, allocation))
    return `its task of job ${allocation.job_id} was cancelled or requeued`;
  const isCaused =
    ["forced", "node_removed", "cancelled"].includes(end_reason) || (end_reason === "released" && !allocation.job_id);
  const isReported = end_reason ? !isCaused : ["attempt_ended", "job_ended"].includes(type);
  return isReported ? "" : `by ${actor}`;
}

function ofAllocation({ type, end_reason, allocation }) {
  const alerts = allocation.alerts.map(({ kind }) => words(kind));
  const alerted = alerts.length ? { tone: "warn" } : { title: "alert cleared", tone: "good" };
  return {
    ...(type === "alerted" && alerted),
    ...(end_reason && {
      title: end_reason === "revoked" && allocation.revoked ? "ended after its revocation" : words(end_reason),
      tone: endTone(end_reason),
    }),
    subject: allocation.id,
    kind: "allocation",
    notes: [
      allocation.revoke_reason,
      ...alerts,
      holder(allocation),
      holdings(allocation) + where(allocation),
      allocation.waiting_id && `waited ${duration(allocation.waited_ms)}`,
      ...marks(allocation),
      ...pairs(allocation.tags),
    ],
    unshown: [allocation.waiting_id, ...placementsOf(allocation).map(({ node }) => node)],
  };
}

function ofBooking({ type, booking, booking_end }) {
  const warned = booking.warning ? { tone: "warn" } : { title: "warning cleared", tone: "good" };
  return {
    ...(type === "booking_warned" && warned),
    ...(booking_end && { title: `booking ${booking_end}`, tone: booking_end === "unused" ? "warn" : "quiet" }),
    subject: booking.name,
    kind: "booking",
    notes: [booking.warning, bookedWhat(booking), bookedWhen(booking), ...pairs(booking.tags)],
    unshown: booking.placements.map(({ node }) => node),
  };
}

function ofJob({ type, job }) {
  const { id, index, name, attempt } = job;
  const state = attempt?.ending?.state ?? job.state;
  const ending = type.endsWith("ended") && {
    title: `${type === "attempt_ended" ? "attempt " : ""}${words(state)}`,
    tone: JOB_TONES[state] ?? "quiet",
  };
  const notes = [name, !ending && !attempt && state && words(state), attempt && `on ${attempt.node}`, holder(job)];
  return { ...ending, subject: `job ${id}${index ? `_${index}` : ""}`, notes, unshown: attempt?.other_nodes };
}

function ofSubject(event) {
  const { dequeue_reason, node, pool, judgement, waiting, tenant, usage } = event;
  if (event.allocation) return ofAllocation(event);
  if (event.booking) return ofBooking(event);
  if (event.job) return ofJob(event);
  if (judgement) {
    const [{ allocation_id: subject, verdict }, [tone, title]] = [judgement, verdictWords(judgement.verdict)];
    return { title, tone, subject, kind: "allocation", notes: [verdict.name, verdict.message] };
  }
  if (waiting) {
    const left = dequeue_reason && { title: words(dequeue_reason), tone: endTone(dequeue_reason) };
    const notes = [holder(waiting), asked(waiting), ...marks(waiting), ...pairs(waiting.tags)];
    return { ...left, subject: waiting.id, kind: "request", notes };
  }
  if (tenant) return { subject: tenant.name, notes: tenant.quota ? quotaNotes(tenant.quota) : [] };
  if (usage) {
    const notes = [`${rough(usage.cpu_hours_used)} CPU-hours`, `${rough(usage.gpu_hours_used)} GPU-hours`];
    return { subject: holder(usage), notes };
  }
  if (node) return { subject: node.name, kind: "node", notes: [node.drain_reason, amounts(node.capacity)] };
  return pool && { subject: pool.name, notes: [`capacity ${pool.capacity}`] };
}

/** Its `title`, `tone`, `subject` and `note`, and the `text` to search. Worked out once, and only if it is wanted. */
export function describe(event) {
  if (!event.described) {
    const plain = { title: words(event.type), tone: TONES[event.type] ?? "quiet", subject: "" };
    const { notes = [], unshown = [], ...rest } = { ...plain, ...ofSubject(event) };
    const note = joined([...notes, cause(event)]);
    const text = [event.type, rest.title, rest.subject, note, ...unshown].join(" ").toLowerCase();
    event.described = { ...rest, note, text };
  }
  return event.described;
}

export function eventUrl(event) {
  const { kind, subject } = describe(event);
  return event.job ? jobUrl(event.job.id, event.job.index) : kind && subjectUrl(kind, subject);
}

export const eventTitle = (event) => h(`b.toned.${describe(event).tone}`, describe(event).title);
