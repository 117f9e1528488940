// "Would this fit?": a dry run, which is made again for as long as its answer is shown.

import { blame, causes, parseRequest, placementTable } from "../core/answers.js";
import { call } from "../core/api.js";
import { $, fill, h } from "../core/dom.js";
import { nodeNames, plural } from "../core/format.js";
import { Query } from "../core/query.js";
import { store } from "../core/store.js";

const HINTS = [
  "It says where a request would go, or which constraint, quota or waiting request stands in its way.",
  "With several processes, the amounts are those of each.",
];

function rejected(rejection) {
  const { kind, quota, behind } = rejection;
  const [tone, plain] = kind === "never" ? ["bad", "It would never fit"] : ["warn", "It does not fit now"];
  const verdict = quota.length ? "It is over its quota" : behind ? "It is not its turn" : plain;
  return [h(`p.verdict.${tone}`, verdict), causes(rejection)];
}

function granted({ placements }) {
  const nodes = nodeNames(placements).length;
  return [h("p.verdict.good", `It fits, on ${plural(nodes, "node")}`), placementTable(placements)];
}

async function dryRun({ fields }, signal) {
  return call("RequestResources", { request: await parseRequest(fields, signal), dry_run: true }, signal);
}

export class Fit {
  #answer = new Query(dryRun, 2000);
  /** Unset once a field has changed. */
  #asked = null;

  constructor() {
    const ask = (question) => {
      this.#asked = question;
      this.draw();
    };
    this.form = $("fit").querySelector("form");
    this.form.addEventListener("input", () => ask(null));
    this.form.addEventListener("submit", (event) => {
      event.preventDefault();
      ask({ fields: Object.fromEntries(new FormData(this.form)), at: event.timeStamp });
    });
  }

  draw() {
    this.form.elements.tenant.placeholder = store.caller.rights.tenant || "default";
    const { value, error } = this.#asked ? this.#answer.get(this.#asked) : {};
    const complaint = blame(this.form, error);
    if (!this.#asked)
      fill(
        $("answer"),
        HINTS.map((hint) => h("p.soft", hint)),
      );
    else if (complaint || !value) fill($("answer"), complaint ? h("p.problem", complaint) : h("p.soft", "Checking…"));
    else fill($("answer"), value.allocation ? granted(value.allocation) : rejected(value.rejection));
  }
}
