// Buttons that change something. Each does one thing, in one place, so a late or a second click never does the opposite.

import { explain } from "./api.js";
import { $, fill, h, say } from "./dom.js";
import { store } from "./store.js";

const isSecondClick = (event) => event.detail > 1;

function confirmed(question, label) {
  say($("confirm-question"), question);
  say($("confirm-yes"), label);
  $("confirm").returnValue = "";
  $("confirm").showModal();
  return new Promise((answer) =>
    $("confirm").addEventListener("close", () => answer($("confirm").returnValue), { once: true }),
  );
}

$("confirm").addEventListener("click", (event) => {
  if (event.target.tagName === "BUTTON" && !isSecondClick(event)) $("confirm").close(event.target.value);
});

export class Actions {
  #shown = { subject: null, actions: [] };
  /** The label of the action that is under way. */
  #pending = null;
  /** What the last one had to say. It stands until anything changes. */
  #outcome = null;

  constructor(element) {
    this.element = element;
    element.addEventListener("click", (event) => {
      const action = this.#shown.actions.find(({ label }) => label === event.target.dataset.key);
      if (action && !event.target.ariaDisabled && !isSecondClick(event)) this.#run(action);
    });
  }

  /**
   * Each action has a `label`, another for while it is `pending`, whether it `applies`, and what to `run`, which may
   * return a remark. One with a `question` asks that first.
   */
  show(subject, actions) {
    this.#shown = { subject, actions: actions.filter(Boolean) };
    if (this.#outcome?.situation !== this.#situation()) this.#outcome = null;
    const button = ({ label, pending, applies, question, isPrimary }) =>
      h(
        question ? "button.danger" : isPrimary ? "button.primary" : "button",
        // Unlike `disabled`, this leaves it the keyboard's focus.
        {
          type: "button",
          dataset: { key: label },
          ariaDisabled: !applies || store.isLost || this.#pending !== null || null,
        },
        this.#pending === label ? pending : label,
      );
    const outcome = h("p.problem", { role: "alert" }, this.#outcome?.text);
    fill(this.element, this.#shown.actions.map(button), outcome);
  }

  #situation = () =>
    JSON.stringify([this.#shown.subject, store.returns, this.#shown.actions.map(({ applies }) => applies)]);
  #redraw = () => this.show(this.#shown.subject, this.#shown.actions);

  async #run({ label, question, run }) {
    if (question && !(await confirmed(question, label))) return;
    const situation = this.#situation();
    [this.#pending, this.#outcome] = [label, null];
    this.#redraw();
    const text = await run().catch(explain);
    [this.#pending, this.#outcome] = [null, typeof text === "string" ? { text, situation } : null];
    this.#redraw();
  }
}
