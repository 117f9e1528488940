// The map of nodes: a canvas of the part in view, steered by pointer or keyboard.

import { $, fill, h, matcher, palette, say, surface } from "../core/dom.js";
import { RESOURCES, count, pairs, percent, states } from "../core/format.js";
import { readQueue } from "../core/queue.js";
import { route, subjectUrl } from "../core/route.js";
import { memo, store } from "../core/store.js";
import { group, layOut, nodeAt, nodeBelow, placeOf, shorten } from "./layout.js";
import { clipped, drawDot, drawReserved, drawTile, fullness, isFaulty } from "./tiles.js";

/** More would make the menu useless. */
const MAX_LABELS = 30;
/** The map is as high as its nodes need, within these. */
const [LEAST_PX, MOST_PX] = [300, 580];

function searchText(node) {
  const cards = node.gpus.flatMap((card) => (isFaulty(card) ? [card.model, "faulty"] : [card.model]));
  return [node.name, ...states(node), ...pairs(node.labels), ...new Set(cards)].join(" ").toLowerCase();
}

/** By name, those that have all the typed words. */
export function matchingNodes(typed) {
  const [matches, all] = [matcher(typed), store.cluster.sortedNodes];
  return matches ? all.filter((node) => matches((node.text ??= searchText(node)))) : all;
}

function describe(node) {
  const had = Object.entries(RESOURCES).filter(([resource]) => node.capacity[resource]);
  const shares = had.map(([resource, name]) => `${name} ${percent(fullness(node, resource))}`);
  const reserved = readQueue().reserved.has(node.name) ? ["reserved"] : [];
  return `${node.name}: ${[...states(node), ...reserved, ...shares].join(", ")}`;
}

/** For each node with a flagged allocation, the cards that such allocations hold. */
function flagsOf({ flagged, allocations }) {
  const flags = new Map();
  for (const { node, gpus } of [...flagged].flatMap((id) => allocations.get(id).placements)) {
    if (!flags.has(node)) flags.set(node, new Set());
    gpus.forEach(({ id }) => flags.get(node).add(id));
  }
  return flags;
}

export class NodeMap {
  layout = layOut([], 0, 0, "tiles");
  #laidOut = memo();
  #labelled = memo();
  /** Names: of the node that the keyboard is on, and of the one under the pointer. */
  #current = null;
  #hovered = null;

  constructor() {
    const element = $("map");
    Object.assign(this, { element, canvas: element.querySelector("canvas") });
    const under = ({ offsetX, offsetY }) => nodeAt(this.layout, offsetX, offsetY + element.scrollTop)?.name;
    const hover = (name) => {
      if (name === this.#hovered) return;
      this.#hovered = name;
      this.canvas.style.cursor = name ? "pointer" : "";
      this.#drawCursor();
    };
    this.canvas.addEventListener("pointermove", (event) => hover(under(event)));
    this.canvas.addEventListener("pointerleave", () => hover(null));
    this.canvas.addEventListener(
      "click",
      (event) => under(event) && route.go(subjectUrl("node", (this.#current = under(event)))),
    );
    element.addEventListener("keydown", (event) => this.#press(event));
    element.addEventListener("scroll", () => this.draw());
    for (const name of ["focus", "blur"]) element.addEventListener(name, () => this.#drawCursor());
  }

  draw() {
    const { cluster } = store;
    this.#labelled([cluster, cluster.nodeChanges, route.get("group")], () => this.#offerLabels());
    const width = this.canvas.clientWidth;
    const [filter, label, zoom] = ["nodes", "group", "size"].map((name) => route.get(name));
    this.layout = this.#laidOut([cluster, cluster.nodeChanges, filter, label, zoom, width], () => {
      const nodes = matchingNodes(filter);
      say($("node-count"), (filter ? `${count(nodes.length)} of ` : "") + count(cluster.nodes.size));
      const groups = group(nodes, label);
      const layout = layOut(groups, width, MOST_PX, zoom);
      if (layout.cell.isTile) groups.forEach(([, members]) => shorten(members));
      return layout;
    });
    this.element.style.setProperty("--height", `${Math.max(LEAST_PX, Math.min(MOST_PX, this.layout.height))}px`);
    const { pen, height } = surface(this.canvas);
    this.canvas.parentElement.style.height = `${Math.max(height, this.layout.height)}px`;
    if (!this.layout.rows.length) {
      Object.assign(pen, { fillStyle: palette.soft, font: `13px ${palette.font}`, textAlign: "center" });
      const text = cluster.nodes.size ? "No node matches." : "No node has joined. Start one with: allot agent";
      pen.fillText(text, width / 2, height / 2);
    }
    pen.translate(0, -this.element.scrollTop);
    this.#drawNodes(pen, this.element.scrollTop, height);
    this.#drawCursor();
  }

  #drawNodes(pen, top, height) {
    const { headings, rows, across, down, cell } = this.layout;
    const isInView = ({ y }) => y > top - Math.max(down, 24) && y < top + height;
    Object.assign(pen, { fillStyle: palette.soft, font: `12px ${palette.font}` });
    for (const heading of headings.filter(isInView)) {
      const text = `${heading.name}  ·  ${count(heading.count)}`;
      pen.fillText(clipped(pen, text, heading.width), heading.x + 1, heading.y + 14);
    }
    const [draw, resource] = [cell.isTile ? drawTile : drawDot, $("measure").value];
    const [flags, { reserved }] = [flagsOf(store.cluster), readQueue()];
    for (const { x, y, nodes } of rows.filter(isInView)) {
      nodes.forEach((node, at) => {
        draw(pen, node, x + at * across, y, cell, resource, flags.get(node.name));
        if (reserved.has(node.name)) drawReserved(pen, x + at * across, y, cell);
      });
    }
  }

  /** It is an element, so that moving it draws no node again. */
  #drawCursor() {
    const hasKeys = this.element.matches(":focus-visible");
    if (hasKeys && !placeOf(this.layout, this.#current)) this.#current = this.layout.rows[0]?.nodes[0].name;
    const name = this.#hovered ?? (hasKeys ? this.#current : null);
    const [place, { width, height, isTile }] = [name && placeOf(this.layout, name), this.layout.cell];
    const hint = isTile ? "Bars are CPU and memory, and cells are GPUs." : "Each square is a node.";
    say($("pointed"), place ? describe(place.node) : hint);
    $("cursor").hidden = !place;
    if (!place) return;
    const [{ x, y }, out] = [place, isTile ? 0 : 2];
    const box = { left: x - out, top: y - out, width: width + 2 * out, height: height + 2 * out };
    for (const side in box) $("cursor").style[side] = `${box[side]}px`;
    $("cursor").style.borderRadius = isTile ? "6px" : "3px";
  }

  #offerLabels() {
    const keys = new Set([route.get("group")]);
    for (const { labels } of store.cluster.nodes.values()) {
      for (const key in labels) if (keys.size <= MAX_LABELS && key !== "name") keys.add(key);
    }
    const option = (value) => h("option", { value }, `By ${value || "hardware"}`);
    fill($("group"), [...keys.add("")].sort().map(option));
    $("group").value = route.get("group");
  }

  #press(event) {
    const { layout, element } = this;
    const nodes = layout.rows.flatMap((row) => row.nodes);
    if (!nodes.length) return;
    const at = Math.max(
      0,
      nodes.findIndex(({ name }) => name === this.#current),
    );
    const page = Math.floor(element.clientHeight / layout.down) - 1;
    const along = { ArrowRight: at + 1, ArrowLeft: at - 1, Home: 0, End: Infinity, Enter: at }[event.key];
    const below = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page }[event.key];
    if (along == null && !below) return;
    event.preventDefault();
    const next = below
      ? nodeBelow(layout, placeOf(layout, nodes[at].name), below)
      : nodes[Math.max(0, Math.min(nodes.length - 1, along))];
    [this.#current, this.#hovered] = [next.name, null];
    const { y } = placeOf(layout, next.name);
    element.scrollTop = Math.min(y - 24, Math.max(element.scrollTop, y + layout.down - element.clientHeight));
    this.#drawCursor();
    if (event.key === "Enter") route.go(subjectUrl("node", next.name));
  }
}
