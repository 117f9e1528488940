// Cluster use over time: a chart for each resource.

import { call } from "../core/api.js";
import { $, fill, h, palette, say, surface } from "../core/dom.js";
import { RESOURCES, amount, clock, duration, percent, share } from "../core/format.js";
import { Query } from "../core/query.js";
import { store } from "../core/store.js";

/** A young broker's few points fill the chart, but are not stretched further than this. */
const SHORTEST_SPAN_MS = 10_000;
/** Twice what the broker keeps. Past it, they are read afresh, thinned. */
const MAX_POINTS = 4000;
const AXIS_PX = 17;
/** A step this many times as long as those beside it is an outage, of which nothing is known. */
const GAP_FACTOR = 3;

/** Runs of points between the outages. */
function unbroken(points) {
  const step = (at) => points[at]?.unix_ms - points[at - 1]?.unix_ms || 0;
  const runs = [];
  points.forEach((point, at) => {
    if (!at || step(at) > GAP_FACTOR * Math.max(1000, step(at - 1), step(at + 1))) runs.push([]);
    runs.at(-1).push(point);
  });
  return runs;
}

async function readPoints(_, signal, known = []) {
  const last = known.at(-1)?.unix_ms ?? 0;
  const afresh = known.length > MAX_POINTS || last > store.now() + SHORTEST_SPAN_MS;
  const { points } = await call("GetHistory", { after_unix_ms: afresh ? 0 : last }, signal);
  return afresh ? points : known.concat(points);
}

function plot(canvas, points, resource, [from, to], pointed) {
  const { pen, width, height } = surface(canvas);
  const floor = height - AXIS_PX;
  const x = (point) => ((point.unix_ms - from) / (to - from)) * (width - 4);
  const y = (point, series) =>
    floor - Math.min(1, point[series][resource] / point.capacity[resource] || 0) * (floor - 3);
  Object.assign(pen, { strokeStyle: palette.line, fillStyle: palette.soft, font: `11px ${palette.font}` });
  for (const level of [3, floor / 2 + 1, floor]) pen.stroke(new Path2D(`M0 ${Math.round(level) + 0.5}H${width}`));
  pen.fillText(store.isLost ? clock(from) : `${duration(to - from)} ago`, 0, height - 3);
  pen.textAlign = "right";
  pen.fillText(store.isLost ? clock(to) : "now", width, height - 3);
  for (const series of ["granted", "used"]) {
    const known = points.filter((point) => point[series][resource] != null && point.capacity[resource]);
    if (!known.length) continue;
    const [line, area, last] = [new Path2D(), new Path2D(), known.at(-1)];
    for (const run of unbroken(known)) {
      const part = new Path2D();
      for (const point of run) part.lineTo(x(point), y(point, series));
      line.addPath(part);
      for (const point of [run.at(-1), run[0]]) part.lineTo(x(point), floor);
      area.addPath(part);
    }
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
  #points = new Query(readPoints, 1000);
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

  #point(along) {
    this.#pointer = along;
    store.changed();
  }

  draw() {
    // After an outage another broker may answer, with points of its own.
    const all = this.#points.get({ returns: store.returns }).value ?? [];
    const to = all.at(-1)?.unix_ms;
    $("charts").classList.toggle("unknown", !to);
    if (!to) return;
    const inSpan = all.filter(({ unix_ms }) => unix_ms >= to - $("span").value);
    // Before the first node there is nothing to plot.
    const points = inSpan.slice(
      Math.max(
        0,
        inSpan.findIndex(({ capacity }) => capacity.cpu_millis),
      ),
    );
    const from = Math.min(points[0].unix_ms, to - SHORTEST_SPAN_MS);
    const pointed =
      this.#pointer == null ? null : points.find(({ unix_ms }) => unix_ms >= from + this.#pointer * (to - from));
    for (const { resource, card, figure, keys, canvas } of this.charts) {
      const { capacity, granted, used } = pointed ?? points.at(-1);
      const [whole, part, measured] = [capacity[resource], granted[resource], used[resource]];
      card.hidden = resource === "gpu_millis" && !points.some((point) => point.capacity[resource]);
      say(figure, (pointed ? `${clock(pointed.unix_ms)}  ` : "") + (whole ? percent(part / whole) : "–"));
      fill(
        keys,
        h("span.key.info", `${share(amount(resource, part), amount(resource, whole))} granted`),
        measured != null && whole > 0 && h("span.key.good", `${percent(measured / whole)} used`),
      );
      plot(canvas, points, resource, [from, to], pointed);
    }
  }
}
