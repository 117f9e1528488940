// The drawer that shows one node, allocation, waiting request or booking, with what the caller can do to it.

import { Actions } from "../core/actions.js";
import { $, fill, say } from "../core/dom.js";
import { SUBJECTS, route, subjectUrl } from "../core/route.js";
import { allocationView } from "./allocation.js";
import { bookingView } from "./booking.js";
import { nodeView } from "./node.js";
import { Report } from "./report.js";
import { requestView } from "./request.js";

/** Each takes a key, and gives a `title`, a `body`, and perhaps `actions`, the `fields` for those, and a `report`. */
const VIEWS = { node: nodeView, allocation: allocationView, request: requestView, booking: bookingView };

export class Drawer {
  #shown = null;
  #actions = new Actions($("actions"));
  #report = new Report();

  constructor() {
    const close = () => this.#shown && route.go(subjectUrl());
    $("close").addEventListener("click", close);
    $("drawer").addEventListener("close", () => $("drawer").open || close());
    // Not at the second half of the double click that opened it.
    $("drawer").addEventListener(
      "mousedown",
      ({ clientX, detail }) => detail < 2 && clientX < $("drawer").offsetLeft && close(),
    );
  }

  draw() {
    const kind = SUBJECTS.find(route.get);
    const [shown, before] = [kind && `${kind} ${route.get(kind)}`, this.#shown];
    this.#shown = shown;
    if (!kind) return $("drawer").close();
    const { title, body, actions = [], fields = [], report } = VIEWS[kind](route.get(kind));
    say($("drawer-title"), title);
    fill($("facts"), body);
    for (const name of ["reason", "force"]) $(name).parentElement.hidden = !fields.includes(name);
    $("act").hidden = !actions.length;
    this.#actions.show(shown, actions);
    this.#report.show(report);
    if (shown === before) return;
    [$("reason").value, $("force").checked] = ["", false];
    if (!$("drawer").open) $("drawer").showModal();
    $("close").focus();
    $("drawer").scrollTop = 0;
  }
}
