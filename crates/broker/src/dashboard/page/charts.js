// Cluster use over time: a chart for each resource.

import { call } from "./api.js";
import { $, fill, h, palette, say, surface } from "./dom.js";
import { RESOURCES, clock, duration, percent, share } from "./format.js";
import { store } from "./store.js";

/** A young broker's few points fill the chart, but are not stretched further than this. */
const SHORTEST_SPAN_MS = 10_000;
/** Twice what the broker keeps. Past it, they are read afresh, thinned. */
const MAX_POINTS = 4000;
const AXIS_PX = 17;

function plot(canvas, points, resource, [from, to], pointed) {
  const { pen, width, height } = surface(canvas);
  const floor = height - AXIS_PX;
  const x = (point) => ((point.unix_ms - from) / (to - from)) * (width - 4);
  const y = (point, series) =>
    floor - Math.min(1, point[series][resource] / point.capacity[resource] || 0) * (floor - 3);
  Object.assign(pen, { strokeStyle: palette.line, fillStyle: palette.soft, font: `11px ${palette.font}` });
  for (const level of [3, floor / 2 + 1, floor])
    pen.stroke(new Path2D(`M0 ${Math.round(level) + 0.5}H${width}`));
  pen.fillText(`${duration(to - from)} ago`, 0, height - 3);
  pen.textAlign = "right";
  pen.fillText("now", width, height - 3);
  for (const series of ["granted", "used"]) {
    const known = points.filter((point) => point[series][resource] != null && point.capacity[resource]);
    if (!known.length) continue;
    const [line, last] = [new Path2D(), known.at(-1)];
    for (const point of known) line.lineTo(x(point), y(point, series));
    const area = new Path2D(line);
    for (const point of [last, known[0]]) area.lineTo(x(point), floor);
    Object.assign(pen, { fillStyle: palette[series], strokeStyle: palette[series], globalAlpha: 0.13 });
    pen.fill(area);
    Object.assign(pen, { globalAlpha: 1, lineWidth: 1.75, lineJoin: "round" });
    pen.setLineDash(series === "used" ? [2, 2] : []);
    pen.stroke(line);
    const marked = known.includes(pointed) ? pointed : last;
    pen.beginPath();
    pen.arc(x(marked), y(marked, series), 3, 0, 2 * Math.PI);
    pen.fill();
  }
}

export class Charts {
  #points = [];
  /** How far along a chart the pointer is, from 0 to 1. */
  #pointer = null;

  constructor() {
    this.charts = Object.entries(RESOURCES).map(([resource, name]) => {
      const [figure, keys, canvas] = [h("strong"), h("p.soft"), h("canvas")];
      const card = h("section.card.chart", h("header", h("h2", name), figure), keys, h("div.plot", canvas));
      Object.assign(canvas, {
        role: "img",
        ariaLabel: `${name} granted and used over time, from 0 to 100% of the cluster`,
      });
      canvas.addEventListener("pointermove", ({ offsetX }) => this.#point(offsetX / canvas.clientWidth));
      canvas.addEventListener("pointerleave", () => this.#point(null));
      $("charts").append(card);
      return { resource, card, figure, keys, canvas };
    });
  }

  async refresh() {
    const last = this.#points.at(-1)?.unix_ms ?? 0;
    const afresh = this.#points.length > MAX_POINTS || last > store.now() + SHORTEST_SPAN_MS;
    const { points: more } = await call("GetHistory", { after_unix_ms: afresh ? 0 : last });
    this.#points = afresh ? more : this.#points.concat(more);
    store.changed();
  }

  #point(along) {
    this.#pointer = along;
    store.changed();
  }

  draw() {
    const to = this.#points.at(-1)?.unix_ms;
    if (!to) return;
    const inSpan = this.#points.filter(({ unix_ms }) => unix_ms >= to - $("span").value);
    // Before the first node there is nothing to plot.
    const points = inSpan.slice(
      Math.max(
        0,
        inSpan.findIndex(({ capacity }) => capacity.cpu_millis),
      ),
    );
    const from = Math.min(points[0].unix_ms, to - SHORTEST_SPAN_MS);
    const pointed =
      this.#pointer == null
        ? null
        : points.find(({ unix_ms }) => unix_ms >= from + this.#pointer * (to - from));
    for (const { resource, card, figure, keys, canvas } of this.charts) {
      const { capacity, granted, used } = pointed ?? points.at(-1);
      const [whole, part, measured] = [capacity[resource], granted[resource], used[resource]];
      card.hidden = resource === "gpu_millis" && !points.some((point) => point.capacity[resource]);
      say(figure, (pointed ? `${clock(pointed.unix_ms)}  ` : "") + (whole ? percent(part / whole) : "–"));
      fill(
        keys,
        h("span.key.info", `${share(resource, part, whole)} granted`),
        measured != null && whole > 0 && h("span.key.good", `${percent(measured / whole)} used`),
      );
      plot(canvas, points, resource, [from, to], pointed);
    }
  }
}
