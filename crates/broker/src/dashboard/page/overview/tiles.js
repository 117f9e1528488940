// Draws one node. Every state has a mark as well as a colour.

import { palette } from "../core/dom.js";
import { RESOURCES } from "../core/format.js";

const PAD_PX = 6;
/** What is free lets the tile show through, so that it stands out on any tint. */
const TRACK_ALPHA = 0.26;
/** More cards than this take a second line of cells. */
const CARDS_IN_LINE = 16;

/** The part that is granted of a resource, or without one, of the fullest. */
export function fullness(node, resource) {
  if (resource) return Math.min(1, node.capacity[resource] ? node.granted[resource] / node.capacity[resource] : 0);
  let most = 0;
  for (const name in RESOURCES) most = Math.max(most, fullness(node, name));
  return most;
}

export const isFaulty = (card) => card.unhealthy || card.intruders.length > 0;

function box(pen, colour, x, y, width, height, radius, alpha = 1) {
  pen.fillStyle = colour;
  pen.globalAlpha = alpha;
  if (radius) {
    pen.beginPath();
    pen.roundRect(x, y, width, height, radius);
    pen.fill();
  } else {
    pen.fillRect(x, y, width, height);
  }
  pen.globalAlpha = 1;
}

/** `down` is a backslash and `up` a slash. */
function strike(pen, colour, x, y, width, height, { down, up }) {
  Object.assign(pen, { strokeStyle: colour, lineWidth: width > 7 ? 1.5 : 1 });
  pen.stroke(
    new Path2D((down ? `M${x} ${y}l${width} ${height}` : "") + (up ? `M${x} ${y + height}l${width} ${-height}` : "")),
  );
}

function fault(pen, x, y, width, height) {
  box(pen, palette.card, x, y, width, height, 2);
  strike(pen, palette.bad, x + 1, y + 1, width - 2, height - 2, { down: true, up: true });
}

function dot(pen, x, y, radius) {
  box(pen, palette.card, x - radius - 1, y - radius - 1, 2 * radius + 2, 2 * radius + 2, radius + 1);
  box(pen, palette.flag, x - radius, y - radius, 2 * radius, 2 * radius, radius);
}

export function clipped(pen, text, width, fromFront) {
  if (pen.measureText(text).width <= width) return text;
  const cut = (kept) => (fromFront ? `…${text.slice(-kept)}` : `${text.slice(0, kept)}…`);
  let kept = Math.min(text.length, Math.ceil(width / 4));
  while (kept > 1 && pen.measureText(cut(kept)).width > width) kept--;
  return cut(kept);
}

const silenceColour = ({ state }) => (state === "lost" ? palette.bad : palette.warn);

/** Room is being kept on the node for a waiting request. */
export function drawReserved(pen, x, y, { width, height, isTile }) {
  Object.assign(pen, { strokeStyle: palette.reserved, lineWidth: isTile ? 1.5 : 1 });
  pen.setLineDash(isTile ? [4, 3] : []);
  pen.beginPath();
  pen.roundRect(x + 0.5, y + 0.5, width - 1, height - 1, isTile ? 6 : 0);
  pen.stroke();
  pen.setLineDash([]);
}

/** `flags` holds the cards of the node's flagged allocations, if it has any such allocation. */
export function drawDot(pen, node, x, y, { width: side }, resource, flags) {
  const radius = side >= 10 ? 2 : 0;
  if (node.state !== "ready" || node.drained) {
    const [isSilent, colour] = node.state === "ready" ? [false, palette.soft] : [true, silenceColour(node)];
    box(pen, colour, x, y, side, side, radius, isSilent ? 0.35 : 0.15);
    return strike(pen, colour, x, y, side, side, { down: isSilent, up: node.state !== "suspect" });
  }
  box(pen, palette.track, x, y, side, side, radius);
  box(pen, palette.granted, x, y, side, side, radius, fullness(node, resource) ** 1.5);
  if (node.gpus.some(isFaulty)) fault(pen, x + side / 5, y + side / 5, side * 0.6, side * 0.6);
  else if (flags) dot(pen, x + side / 2, y + side / 2, Math.max(1, side / 7));
}

function drawCards(pen, node, x, y, width, height, flags) {
  const lines = Math.min(4, Math.ceil(node.gpus.length / CARDS_IN_LINE));
  const columns = Math.ceil(node.gpus.length / lines);
  const gap = columns > 8 ? 0.5 : 2;
  const [across, down] = [(width + gap) / columns, (height + gap) / lines];
  node.gpus.forEach((card, at) => {
    const [left, top] = [x + (at % columns) * across, y + Math.floor(at / columns) * down];
    const [wide, high, part] = [across - gap, down - gap, Math.min(1, (node.cards.get(card.id) ?? 0) / 1000)];
    box(pen, palette.soft, left, top, wide, high, 2, TRACK_ALPHA);
    if (part > 0) box(pen, palette.granted, left, top, wide * part, high, 2);
    if (isFaulty(card)) fault(pen, left, top, wide, high);
    else if (flags?.has(card.id)) dot(pen, left + wide / 2, top + high / 2, 2.5);
  });
}

/** Its name, a bar each for CPU and memory, and a cell for each card. */
export function drawTile(pen, node, x, y, { width, height }, resource, flags) {
  const [left, inner, isReady] = [x + PAD_PX, width - 2 * PAD_PX, node.state === "ready"];
  box(pen, palette.tile, x, y, width, height, 6);
  if (!isReady) box(pen, silenceColour(node), x, y, width, height, 6, 0.2);
  else if (!node.drained) box(pen, palette.granted, x, y, width, height, 6, 0.2 * fullness(node, resource) ** 2);
  if (node.drained) {
    pen.save();
    pen.clip();
    Object.assign(pen, { strokeStyle: palette.soft, lineWidth: 1, globalAlpha: 0.35 });
    for (let at = 0; at < width + height; at += 7) pen.stroke(new Path2D(`M${x + at} ${y}l${-height} ${height}`));
    pen.restore();
  }
  const word = isReady ? node.drained && "drained" : node.state;
  Object.assign(pen, { fillStyle: palette.text, font: `10.5px ${palette.font}` });
  pen.fillText(
    clipped(pen, pen.measureText(node.host).width <= inner ? node.host : node.stem, inner, true),
    left,
    y + 15,
  );
  if (word) {
    Object.assign(pen, {
      fillStyle: isReady ? palette.soft : silenceColour(node),
      font: `600 10.5px ${palette.font}`,
    });
    pen.fillText(word, left, y + 30);
  }
  const thick = node.gpus.length || word ? 3 : 7;
  if (!word || !node.gpus.length) {
    ["cpu_millis", "memory_bytes"].forEach((name, at) => {
      const top = y + (word ? 38 : node.gpus.length ? 22 : 27) + at * (thick + (thick > 3 ? 4 : 2));
      box(pen, palette.soft, left, top, inner, thick, 1.5, TRACK_ALPHA);
      box(pen, palette.granted, left, top, inner * fullness(node, name), thick, 1.5, 0.75);
    });
  }
  if (node.gpus.length) drawCards(pen, node, left, y + 35, inner, height - 35 - PAD_PX, flags);
  if (flags?.size === 0) dot(pen, x + width - 4, y + 4, 2.5);
}
