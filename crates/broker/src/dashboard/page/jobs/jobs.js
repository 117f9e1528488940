// The page of jobs: those that run or wait, and those that ended last.

import { atLeast, constant, list } from "../core/api.js";
import { $, fill, say } from "../core/dom.js";
import { count } from "../core/format.js";
import { Query, problem, unanswered } from "../core/query.js";
import { route, url } from "../core/route.js";
import { store } from "../core/store.js";
import { ENDINGS, jobList } from "./rows.js";

/** A search finds the rest. */
const MAX_LIVE = 500;
const MAX_ENDED = 50;

const newest = (most, states = []) =>
  new Query(
    (request, signal) =>
      list("ListJobs", { ...request, states, newest_first: true, page_size: most }, "jobs", atLeast(most), signal),
    1000,
  );

export class Jobs {
  #live = { query: newest(MAX_LIVE), list: jobList($("live-jobs")) };
  #ended = { query: newest(MAX_ENDED, ENDINGS.map(constant("JOB_STATE"))), list: jobList($("ended-jobs")) };

  draw() {
    const user = store.caller.unix_user;
    const request = { own: user !== "" && route.get("whose") !== "all", search: route.get("q") };
    $("whose").hidden = !user;
    say($("jobs-title"), request.own ? "My jobs" : "Jobs");
    $("older-jobs").href = url("history", { q: request.own ? `${user} ${request.search}`.trim() : request.search });
    const [live, ended] = [this.#live, this.#ended].map(({ query }) => query.get(request));
    const none = (answer, text) => (!answer.value ? unanswered(answer) : request.search ? "No job matches." : text);
    const { items = [], hasMore } = live.value ?? {};
    say($("job-count"), live.value ? `${hasMore ? "the newest " : ""}${count(items.length)} running or waiting` : "");
    fill($("jobs-problem"), problem(live) || problem(ended));
    this.#live.list.show(items, none(live, "No job runs or waits. Submit one with: allot submit -- COMMAND"));
    this.#ended.list.show(ended.value?.items ?? [], none(ended, "No job has ended."));
  }
}
