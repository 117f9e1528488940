// Jobs, as rows of a list.

import { cell, chip, h } from "../core/dom.js";
import { JOB_TONES } from "../core/events.js";
import { clock, count, day, duration, joined, pairs, words } from "../core/format.js";
import { List } from "../core/list.js";
import { jobUrl } from "../core/route.js";
import { store } from "../core/store.js";

const HEADS = ["Job", "State", "Tasks, or node", "User", "Time", "Submitted"];

export const STATES = Object.keys(JOB_TONES);
export const ENDINGS = STATES.filter((state) => state !== "running" && state !== "pending");

export const stateChip = ({ state, held }) =>
  held && state === "pending" ? chip("warn", "held") : chip(JOB_TONES[state] ?? "quiet", words(state));

/** The states that have tasks, with how many. */
export const tally = (counts) => STATES.filter((state) => counts[state]).map((state) => [state, counts[state]]);

/** A state that has one task in a million still shows. */
export const progress = (counts) =>
  h(
    "span.progress",
    tally(counts).map(([state, number]) =>
      h(`i.${JOB_TONES[state]}`, { style: { flexGrow: (number / counts.total) * 1000 } }),
    ),
  );

export function took({ submitted_unix_ms, started_unix_ms, ended_unix_ms }) {
  if (ended_unix_ms != null)
    return started_unix_ms == null ? "never ran" : `took ${duration(ended_unix_ms - started_unix_ms)}`;
  const since = duration(store.now() - (started_unix_ms ?? submitted_unix_ms));
  return started_unix_ms == null ? `waiting ${since}` : `started ${since} ago`;
}

function tasksCell({ counts, array, node, reason }) {
  if (!array.length) return node ? cell(node, reason) : cell(h("span.soft", reason));
  const text = joined(tally(counts).map(([state, number]) => `${count(number)} ${words(state)}`));
  return h("span", progress(counts), h("small", { title: text }, text));
}

function cells(job) {
  const { id, name, user, tenant, tags, submitted_unix_ms } = job;
  return [
    cell(h("span", h("span.soft", `${id} `), h("b", name)), pairs(tags).join(" ")),
    h("span", stateChip(job)),
    tasksCell(job),
    cell(user, tenant),
    cell(took(job)),
    cell(clock(submitted_unix_ms), day(submitted_unix_ms)),
  ];
}

export const jobList = (element) =>
  new List(element, { heads: HEADS, key: ({ id }) => id, cells, href: ({ id }) => jobUrl(id) });
