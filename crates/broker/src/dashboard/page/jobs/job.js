// The page of one job: its progress, its tasks, and one task's attempts and log.

import { Actions } from "../core/actions.js";
import { bytesOf, call, constant, list, newKey } from "../core/api.js";
import { $, cell, chip, chips, facts, fill, h, say, table } from "../core/dom.js";
import { JOB_TONES } from "../core/events.js";
import {
  asked,
  count,
  duration,
  holder,
  joined,
  moment,
  pairs,
  percent,
  plural,
  quoted,
  troubles,
  roughSize,
  waitWords,
  words,
} from "../core/format.js";
import { List } from "../core/list.js";
import { Query, problem, unanswered } from "../core/query.js";
import { estimatedStart, readQueue } from "../core/queue.js";
import { jobUrl, link, route, subjectLink, subjectUrl } from "../core/route.js";
import { isOperator, isOwn, mayChange, store } from "../core/store.js";
import { Log } from "./log.js";
import { ENDINGS, STATES, progress, stateChip, tally, took } from "./rows.js";

/** A state's filter, or an index, finds the rest. */
const MAX_TASKS = 500;
const MAX_DEPENDENCIES = 20;
const AFTER = { success: "after success of", any: "after", failure: "after failure of", each: "task by task after" };
const RETRIED = ENDINGS.filter((state) => state !== "succeeded");

const maySeeWork = (job) => isOperator() || isOwn(job);
const listed = (tasks) => tasks.reduce((sum, { alike }) => sum + 1 + alike, 0);

function outcome(ending) {
  const { exit_code, signal, reason } = ending ?? {};
  return reason || (signal != null ? `signal ${signal}` : exit_code != null ? `exit status ${exit_code}` : "");
}

/** Of one that waits for resources, the queue knows why, if it is that job's turn there. */
function whyItWaits({ id, waits_for, reason }) {
  const request = waits_for === "resources" && readQueue().requests.find(({ job_id }) => job_id === id);
  if (!request) return reason;
  const start = request.estimated_start_unix_ms == null ? "" : `, and starts ${estimatedStart(request)}`;
  return link(
    subjectUrl("request", request.id),
    `${waitWords(request)[1]}, at place ${count(request.place)} in the queue${start}`,
  );
}

function jobFacts({ job, work, request }) {
  const dependency = ({ kind, job }) => h("div", `${AFTER[kind]} `, link(jobUrl(job), `job ${job}`));
  const more = job.dependencies.length - MAX_DEPENDENCIES;
  const terms = [
    asked(request),
    request.processes > 1 && `${count(request.processes)} processes`,
    request.walltime_ms && `for ${duration(request.walltime_ms)}`,
  ];
  return facts({
    Script: work?.script && h("code", new TextDecoder().decode(bytesOf(work.script))),
    [work?.script ? "Arguments" : "Command"]:
      work && (work.command.length ? h("code", work.command.map(quoted).join(" ")) : !work.script && "(interactive)"),
    Directory: work?.directory && h("code", work.directory),
    Output: work?.output && h("code", work.output),
    [job.array.length ? "Each task" : "Asks for"]: joined(
      [...terms, request.booking && `booking ${request.booking}`],
      ", ",
    ),
    Limits: joined(
      [
        job.max_running && `${count(job.max_running)} at once`,
        job.retries && `${count(job.retries)} ${job.retries === 1 ? "retry" : "retries"}`,
      ],
      ", ",
    ),
    User: holder(job),
    Submitted: moment(job.submitted_unix_ms),
    Begins: job.begin_unix_ms && moment(job.begin_unix_ms),
    [job.ended_unix_ms == null ? "Time" : "Ended"]: joined(
      [job.ended_unix_ms && moment(job.ended_unix_ms), took(job)],
      ", ",
    ),
    Depends: job.dependencies.length > 0 && [
      job.dependencies.slice(0, MAX_DEPENDENCIES).map(dependency),
      more > 0 && `and ${count(more)} more`,
    ],
    [job.ended_unix_ms == null ? "Waits" : "Reason"]: whyItWaits(job),
    Tags: chips(pairs(job.tags)),
  });
}

/** Each state is a link that filters the tasks. */
function arrayProgress({ counts }) {
  const ended = counts.total - counts.running - counts.pending;
  const state = ([name, number]) =>
    link(
      route.with({ state: name, task: null, attempt: null }),
      chip(JOB_TONES[name], `${count(number)} ${words(name)}`),
    );
  return [
    h(
      "p",
      h("strong", percent(ended / counts.total)),
      h("span.soft", ` ${count(ended)} of ${plural(counts.total, "task")} ended`),
    ),
    progress(counts),
    h("div.chips", tally(counts).map(state)),
  ];
}

function taskCells(task) {
  const { index, alike, attempts, node, line, history } = task;
  const ending = history.at(-1)?.ending;
  return [
    cell(`${index}`, alike ? `and the next ${count(alike)}` : line),
    h("span", stateChip(task)),
    cell(node, joined([attempts > 1 && `${attempts} attempts`, ending && duration(ending.took_ms)])),
  ];
}

/** The broker takes a task for running until it knows better. */
function warnings({ allocation_id, node, other_nodes }) {
  const { allocations, nodes } = store.cluster;
  const isSuspect = [node, ...other_nodes].some((name) => nodes.get(name)?.state === "suspect");
  const all = [
    ...(isSuspect ? [["warn", "node silent"]] : []),
    ...(allocations.has(allocation_id) ? troubles(allocations.get(allocation_id)) : []),
  ];
  return all.map((it) => [" ", chip(...it)]);
}

function attemptRow(attempt, shown) {
  const { number, node, other_nodes, allocation_id, started_unix_ms, ending } = attempt;
  return [
    number === shown ? h("b", `#${number}`) : link(route.with({ attempt: number }), `#${number}`),
    [stateChip(ending ?? { state: "running" }), !ending && warnings(attempt), h("small.soft", outcome(ending))],
    [subjectLink("node", node), other_nodes.length > 0 && ` +${other_nodes.length}`],
    subjectLink("allocation", allocation_id),
    moment(started_unix_ms),
    duration(ending?.took_ms ?? store.now() - started_unix_ms),
    joined(
      [
        ending?.cpu_time_ms && `${duration(ending.cpu_time_ms)} of CPU`,
        ending?.peak_memory_bytes && roughSize(ending.peak_memory_bytes),
      ],
      ", ",
    ),
  ];
}

export class Job {
  #job = new Query(({ id }, signal) => call("GetJob", { id, page_size: 1 }, signal), 1000);
  #task = new Query((request, signal) => call("GetJob", request, signal), 1000);
  #tasks = new Query(({ id, state }, signal) => {
    const request = { id, fold: true, page_size: MAX_TASKS, states: state ? [constant("JOB_STATE")(state)] : [] };
    // The count tells when the rest of a large array need not be gone through.
    const isEnough = (tasks) => tasks.length >= MAX_TASKS || listed(tasks) >= this.#counts[state || "total"];
    return list("GetJob", request, "tasks", isEnough, signal);
  }, 2000);
  #counts = {};
  #actions = new Actions($("job-actions"));
  #taskActions = new Actions($("task-actions"));
  #log = new Log();
  #list = new List($("task-list"), {
    heads: ["Task", "State", "Node"],
    key: ({ index }) => index,
    cells: taskCells,
    href: ({ index }) => route.with({ task: index, attempt: null }),
    isChosen: ({ index }) => `${index}` === route.get("task"),
  });

  constructor() {
    $("task-state").append(...STATES.map((value) => h("option", { value }, words(value))));
  }

  leave = () => this.#log.show(null);

  draw() {
    const id = Number(route.path.split("/")[1]);
    const answer = this.#job.get({ id });
    const job = answer.error?.code === "not_found" ? null : answer.value?.job;
    const isArray = job?.array.length > 0;
    fill($("job-title"), h("span.soft", `Job ${id} `), job && [job.name, " ", stateChip(job)]);
    fill($("job-facts"), job ? [problem(answer), jobFacts(answer.value)] : h("p.soft", unanswered(answer)));
    fill($("job-progress"), isArray && arrayProgress(job));
    [$("tasks").hidden, $("task").hidden] = [!isArray, !job];
    this.#actions.show(id, job && mayChange(job) ? this.#jobActions(job) : []);
    if (!job) return this.leave();
    if (isArray) this.#drawTasks(job);
    this.#drawTask(job, isArray ? route.get("task") : "0");
  }

  #change(id, index, action) {
    return async () => {
      const { job } = await call("ChangeJob", { id, index, action: constant("JOB_ACTION")(action), key: newKey() });
      for (const query of [this.#job, this.#task, this.#tasks]) query.refresh();
      if (action === "retry" && job.ended_unix_ms != null) return `It cannot run: ${job.reason}`;
    };
  }

  #jobActions(job) {
    const [{ id, held, counts }, change] = [job, (action) => this.#change(job.id, null, action)];
    const left = counts.running + counts.pending;
    const question = `Cancel job ${id}, ${job.name}?${job.array.length ? ` It has ${plural(left, "task")} left.` : ""}`;
    return [
      { label: "Hold", pending: "Holding…", applies: !held && counts.pending > 0, run: change("hold") },
      maySeeWork(job) && { label: "Resume", pending: "Resuming…", applies: held && left > 0, run: change("resume") },
      maySeeWork(job) && {
        label: "Retry",
        pending: "Retrying…",
        applies: !job.interactive && RETRIED.some((it) => counts[it]),
        run: change("retry"),
      },
      { label: "Cancel job", pending: "Cancelling…", applies: left > 0, question, run: change("cancel") },
    ];
  }

  #drawTasks({ id, counts }) {
    const state = $("task-state").value;
    this.#counts = counts;
    const answer = this.#tasks.get({ id, state });
    const [tasks, all] = [answer.value?.items ?? [], counts[state || "total"]];
    say(
      $("task-count"),
      (answer.value?.hasMore && listed(tasks) < all ? `${count(listed(tasks))} of ` : "") + count(all),
    );
    this.#list.show(tasks, answer.value ? "No task is in this state." : unanswered(answer));
    const isTyping = document.activeElement === $("task-index");
    if (!route.get("task") && tasks.length && !isTyping) queueMicrotask(() => route.set({ task: tasks[0].index }));
  }

  #drawTask(job, index) {
    const answer = /^\d{1,9}$/.test(index) ? this.#task.get({ id: job.id, index: Number(index) }) : null;
    const task = answer?.error?.code === "not_found" ? null : answer?.value?.tasks[0];
    const attempt =
      task && (task.history.find(({ number }) => `${number}` === route.get("attempt")) ?? task.history.at(-1));
    const isArray = job.array.length > 0;
    fill($("task-title"), isArray && task ? [`Task ${index} `, stateChip(task)] : "Attempts");
    const heads = ["Attempt", "Outcome", "Node", "Allocation", "Started", "Took", "Used"];
    fill(
      $("attempts"),
      task ? problem(answer) : h("p.soft", answer ? unanswered(answer) : "Choose a task, or type its index."),
      task?.line ? facts({ Line: h("code", task.line) }) : null,
      task &&
        (attempt
          ? table(
              heads,
              task.history.map((it) => attemptRow(it, attempt.number)),
            )
          : h("p.soft", joined(["It has not started", task.reason], ": "))),
    );
    const change = (action) => this.#change(job.id, task.index, action);
    const question = `Cancel task ${index} of job ${job.id}?`;
    this.#taskActions.show(
      [job.id, index],
      isArray && task && mayChange(job)
        ? [
            maySeeWork(job) && {
              label: "Retry task",
              pending: "Retrying…",
              applies: RETRIED.includes(task.state),
              run: change("retry"),
            },
            {
              label: "Cancel task",
              pending: "Cancelling…",
              applies: !ENDINGS.includes(task.state),
              question,
              run: change("cancel"),
            },
          ]
        : [],
    );
    const hasLog = attempt && !job.interactive;
    $("log-private").hidden = !hasLog || maySeeWork(job);
    this.#log.show(
      hasLog && maySeeWork(job) ? { id: job.id, index: task.index, attempt: attempt.number } : null,
      isArray,
    );
  }
}
