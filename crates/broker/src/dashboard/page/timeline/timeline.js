// The page that shows each node over time. A drag along a node books it.

import { $, cssPercent, fill, h, say } from "../core/dom.js";
import { MINUTE_MS, NODE_TONES, amounts, count, day, hourAndMinute, nodeNames, states } from "../core/format.js";
import { Rows } from "../core/list.js";
import { readQueue } from "../core/queue.js";
import { link, route, subjectUrl } from "../core/route.js";
import { memo, store } from "../core/store.js";
import { matchingNodes } from "../overview/map.js";
import { barsOf, estimateBar } from "./bars.js";
import { BookForm } from "./book.js";
import { soonestBookings } from "./bookings.js";

/** Between ticks of the axis, in minutes. */
const STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720, 1440, 2880, 7200];
const TICK_PX = 90;
/** So much of the span lies before now. */
const PAST = 1 / 8;
/** It moves on in steps of this part of the span, so that most redraws change nothing. */
const GRAIN = 1 / 1000;
/** In the row of those that wait. */
const MAX_ESTIMATES = 12;
/** A lower bar has no room for its name. */
const LABELLED_HEIGHT = 0.3;
const LEAST_DRAG_PX = 6;
const WAITING = { name: "", isWaiting: true };

const stepFor = (ms) => MINUTE_MS * (STEPS.find((minutes) => minutes * MINUTE_MS >= ms) ?? STEPS.at(-1));

/** The multiples of `step` in local time, within the span. */
function ticks({ from, span }, step) {
  const local = (unixMs) => unixMs - new Date(unixMs).getTimezoneOffset() * MINUTE_MS;
  const all = [];
  for (let at = Math.ceil(local(from) / step) * step; at < local(from + span); at += step)
    all.push(at + (at - local(at)));
  return all;
}

export class Timeline {
  #nodes = memo();
  #booked = memo();
  #form = new BookForm();
  #rows = new Rows($("timeline-rows"), { key: ({ name }) => name, row: (node) => this.#row(node) });
  /** What is in view: `from`, `span`, the bookings by node, and the requests that have an estimate. */
  #view = {};
  /** The node's name, and the times at which it began and has come to. */
  #drag = null;

  constructor() {
    const move = (by) => route.set({ from: (by && Math.round(this.#view.from + by * this.#view.span)) || null });
    for (const [id, by] of [
      ["earlier", -0.5],
      ["now", 0],
      ["later", 0.5],
    ])
      $(id).addEventListener("click", () => move(by));
    $("book-open").addEventListener("click", () => this.#form.open({}));
    const { element } = this.#rows;
    element.addEventListener("pointerdown", (event) => this.#begin(event));
    addEventListener("pointermove", (event) => this.#move(event));
    addEventListener("pointerup", () => this.#drop());
    // A finger that moves up or down scrolls.
    addEventListener("pointercancel", () => (this.#drag = null));
  }

  leave = () => this.#form.draw();

  draw() {
    const [{ cluster }, filter, span] = [store, route.get("q"), Number($("timeline-span").value)];
    const nodes = this.#nodes([cluster, cluster.nodeChanges, filter], () => [WAITING, ...matchingNodes(filter)]);
    const bookings = this.#booked([cluster.bookings, cluster.bookingChanges], () => {
      const pairs = soonestBookings().flatMap((booking) =>
        nodeNames(booking.placements).map((node) => ({ node, booking })),
      );
      return Map.groupBy(pairs, ({ node }) => node);
    });
    const asked = Number(route.get("from"));
    const from =
      asked > 0 && asked < 1e14 ? asked : Math.floor((store.now() - PAST * span) / (GRAIN * span)) * GRAIN * span;
    const requests = readQueue().requests.filter(({ estimated_start_unix_ms: at }) => at != null);
    this.#view = { from, span, bookings, requests };
    const { role, tenant } = store.caller.rights;
    say($("timeline-count"), (filter ? `${count(nodes.length - 1)} of ` : "") + count(cluster.nodes.size));
    say(
      $("timeline-note"),
      `${role === "viewer" ? "" : "Drag along a node to book it. "}${tenant ? "Other tenants' bookings are not shown." : ""}`,
    );
    [$("book-open").hidden, $("others").hidden] = [role === "viewer", !tenant];
    this.#drawAxis();
    this.#rows.show(nodes, "");
    this.#form.draw();
  }

  #along = (unixMs) => Math.max(0, Math.min(1, (unixMs - this.#view.from) / this.#view.span));

  #drawAxis() {
    const at = (unixMs) => ({ style: { left: cssPercent(this.#along(unixMs)) } });
    const times = ticks(this.#view, stepFor((this.#view.span * TICK_PX) / $("axis").clientWidth));
    const name = (unixMs) => (hourAndMinute(unixMs) === "00:00" ? day(unixMs) : hourAndMinute(unixMs));
    const now = this.#along(store.now());
    say($("axis-day"), day(this.#view.from));
    fill(
      $("axis"),
      times.filter((it) => this.#along(it) < 0.97).map((it) => h("span", at(it), name(it))),
    );
    fill(
      $("grid"),
      times.map((it) => h("i", at(it))),
      now > 0 && now < 1 && h("i.now", at(store.now())),
    );
  }

  #bar({ kind, from, until, top, height, href, label, title }) {
    const [left, right] = [from, until].map(this.#along);
    if (right === left) return null;
    const style = {
      left: cssPercent(left),
      width: cssPercent(right - left),
      top: cssPercent(top),
      height: cssPercent(height),
    };
    const properties = { style, tabIndex: -1, draggable: false, ...(href && { href, title, dataset: { key: href } }) };
    return h(`a.bar.${kind}${until === Infinity ? ".open" : ""}`, properties, height >= LABELLED_HEIGHT && label);
  }

  #row(node) {
    const { from, span, requests, bookings } = this.#view;
    const lane = (name, bars) =>
      h(
        "div.lane",
        name,
        h(
          "div.track",
          { dataset: { node: node.name } },
          bars.map((it) => this.#bar(it)),
        ),
      );
    if (node.isWaiting) {
      const first = requests.slice(0, MAX_ESTIMATES);
      const name = h(
        "span",
        h("b", "Queue"),
        readQueue().waiting != null && h("small", `${count(first.length)} of ${count(readQueue().waiting)} estimated`),
      );
      return lane(
        name,
        first.map((it, at) => estimateBar(it, at / Math.max(3, first.length), 1 / Math.max(3, first.length))),
      );
    }
    const isInView = (it) => it.from_unix_ms < from + span && (it.until_unix_ms ?? Infinity) > from;
    const bars = barsOf(node, (bookings.get(node.name) ?? []).map(({ booking }) => booking).filter(isInView), requests);
    if (this.#drag?.node === node.name) bars.push({ kind: "booking.drawn", ...this.#dragged(), top: 0, height: 1 });
    const tone = NODE_TONES[states(node)[0]];
    return lane(
      link(
        subjectUrl("node", node.name),
        { title: node.name },
        h(`span.dotted.${tone}`, h("span", h("bdi", node.host))),
        h("small", amounts(node.capacity)),
      ),
      bars,
    );
  }

  #timeAt({ clientX }) {
    const { left, width } = $("axis").getBoundingClientRect();
    return this.#view.from + Math.max(0, Math.min(1, (clientX - left) / width)) * this.#view.span;
  }

  /** In round times. */
  #dragged() {
    const [{ began, reached }, step] = [this.#drag, stepFor(this.#view.span / 100)];
    const from = Math.round(Math.min(began, reached) / step) * step;
    return { from, until: Math.max(from + step, Math.round(Math.max(began, reached) / step) * step) };
  }

  #begin(event) {
    const node = event.target.closest(".track")?.dataset.node;
    if (node && event.button === 0 && !$("book-open").hidden)
      this.#drag = { aimed: node, x: event.clientX, began: this.#timeAt(event) };
  }

  #move(event) {
    if (!this.#drag || (!this.#drag.node && Math.abs(event.clientX - this.#drag.x) < LEAST_DRAG_PX)) return;
    // Or letting go over the bar where it began would open that.
    this.#rows.element.setPointerCapture(event.pointerId);
    Object.assign(this.#drag, { node: this.#drag.aimed, reached: this.#timeAt(event) });
    this.#rows.draw();
  }

  #drop() {
    if (this.#drag?.node) this.#form.open({ node: this.#drag.node, ...this.#dragged() });
    this.#drag = null;
    store.changed();
  }
}
