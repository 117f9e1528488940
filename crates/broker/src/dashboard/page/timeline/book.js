// The form that makes a booking. While it is filled in, a dry run says what would be booked.

import { Actions } from "../core/actions.js";
import { blame, causes, parseRequest, placementTable } from "../core/answers.js";
import { call, newKey } from "../core/api.js";
import { $, fill, h } from "../core/dom.js";
import { bookedWhen } from "../core/events.js";
import { MINUTE_MS, dayAndTime, duration } from "../core/format.js";
import { Query } from "../core/query.js";
import { route } from "../core/route.js";
import { store } from "../core/store.js";

/** It is asked once the typing has paused. */
const PAUSE_MS = 250;

/** As an input of a local date and time takes it, and never earlier. */
function localText(unixMs) {
  const minute = Math.ceil(unixMs / MINUTE_MS) * MINUTE_MS;
  return new Date(minute - new Date(minute).getTimezoneOffset() * MINUTE_MS).toISOString().slice(0, 16);
}

async function book({ name, from_unix_ms, exclusive, whole_tenant, ...fields }, more, signal) {
  // The broker reads a length as it reads a walltime.
  const { walltimeMs, ...request } = await parseRequest(
    { ...fields, walltime: fields.walltime.trim() || "1h" },
    signal,
  );
  Object.assign(request, { exclusive: Boolean(exclusive), user: store.caller.unix_user, key: more.key });
  const from = from_unix_ms ? new Date(from_unix_ms).getTime() : null;
  return call(
    "Book",
    {
      name: name.trim() || more.name,
      request,
      from_unix_ms: from,
      length_ms: walltimeMs,
      whole_tenant: Boolean(whole_tenant),
      dry_run: more.dry_run,
    },
    signal,
  );
}

export class BookForm {
  #form = $("book").querySelector("form");
  #actions = new Actions($("book-actions"));
  #trial = new Query(({ fields, key }, signal) => book(fields, { dry_run: true, name: key }, signal), 3000);
  /** The `fields`, and the `key` that makes booking them safe to repeat. Unset while they are being changed. */
  #asked = null;
  #pause = null;

  constructor() {
    $("book-close").addEventListener("click", () => $("book").close());
    $("book").addEventListener("close", () => route.get("book") && !$("book").open && route.set({ book: null }));
    this.#form.addEventListener("submit", (event) => event.preventDefault());
    this.#form.addEventListener("input", () => this.#changed());
    $("book-answer").addEventListener("click", ({ target }) => {
      if (!target.dataset.earliest) return;
      this.#form.elements.from_unix_ms.value = localText(Number(target.dataset.earliest));
      this.#changed();
    });
  }

  /** With a `node`, it proposes all of that, `from` and `until` the given times. */
  open({ node, from, until }) {
    const { elements } = this.#form;
    this.#form.reset();
    if (node) {
      const start = Math.max(from, store.now());
      elements.select.value = `name=${/^[\w.-]+$/.test(node) ? node : JSON.stringify(node)}`;
      elements.exclusive.checked = true;
      elements.from_unix_ms.value = from > store.now() ? localText(from) : "";
      elements.walltime.value = duration(Math.max(1, Math.round((until - start) / MINUTE_MS)) * MINUTE_MS);
    }
    // In the address, so that Back closes it.
    route.go(route.with({ book: "new" }));
  }

  #changed() {
    this.#asked = null;
    clearTimeout(this.#pause);
    this.#pause = setTimeout(() => {
      this.#asked = { fields: Object.fromEntries(new FormData(this.#form)), key: newKey() };
      this.draw();
    }, PAUSE_MS);
    this.draw();
  }

  draw() {
    if (!route.get("book")) return $("book").close();
    if (!$("book").open) {
      this.#form.elements.tenant.placeholder = store.caller.rights.tenant || "default";
      $("book").showModal();
      return this.#changed();
    }
    const { value, error } = this.#asked ? this.#trial.get(this.#asked) : {};
    const [complaint, { booking, rejection }] = [blame(this.#form, error), (!error && value) || {}];
    const [earliest, isNamed] = [rejection?.earliest_unix_ms, this.#form.elements.name.value.trim() !== ""];
    fill(
      $("book-answer"),
      complaint ? h("p.problem", complaint) : !value && h("p.soft", "Checking…"),
      booking && [
        h("p.verdict.good", isNamed ? "It can be booked" : "It can be booked, once it has a name"),
        h("p", bookedWhen(booking)),
        placementTable(booking.placements),
      ],
      rejection && [
        h("p.verdict.warn", rejection.quota.length ? "It is over the quota" : "It cannot be booked for then"),
        earliest &&
          h(
            "p",
            h(
              "button",
              { type: "button", dataset: { earliest } },
              `Try from ${dayAndTime(Math.ceil(earliest / MINUTE_MS) * MINUTE_MS)}`,
            ),
          ),
        causes(rejection),
      ],
    );
    this.#actions.show(this.#asked, [
      {
        label: "Book",
        pending: "Booking…",
        isPrimary: true,
        applies: Boolean(booking) && isNamed,
        run: () => this.#book(),
      },
    ]);
  }

  async #book() {
    const { booking, rejection } = await book(this.#asked.fields, { key: this.#asked.key });
    if (!booking) return rejection.message;
    route.set({ book: null, booking: booking.name });
  }
}
