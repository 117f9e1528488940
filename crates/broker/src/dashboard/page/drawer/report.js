// An allocation's report, in a frame that runs no script, and whose own policy lets it load nothing.

import { call } from "../core/api.js";
import { $, fill } from "../core/dom.js";
import { Query, problem } from "../core/query.js";

export class Report {
  #report = new Query((id, signal) => call("GetReport", { id, with_files: true }, signal), 3000);
  #written = null;

  /** Without an id it shows none. */
  show(id) {
    const answer = id ? this.#report.get(id) : {};
    const [frame, page, html] = [$("report"), $("report").contentDocument.documentElement, answer.value?.html];
    fill($("report-problem"), answer.error?.code !== "not_found" && problem(answer));
    frame.hidden = !html;
    if (!html) return;
    if (html !== this.#written || !page.querySelector("h1")) {
      const folds = () => [...page.querySelectorAll("details")];
      const open = folds().map((it) => it.open);
      page.ownerDocument.onkeydown = ({ key }) => void (key === "Escape" && $("drawer").close());
      page.innerHTML = this.#written = html;
      if (folds().length === open.length) folds().forEach((it, at) => (it.open = open[at]));
    }
    page.style.colorScheme = getComputedStyle(frame).colorScheme;
    frame.style.height = `${page.offsetHeight + 2}px`;
  }
}
