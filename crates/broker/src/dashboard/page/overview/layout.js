// Where each node lies on the map: in rows of equal cells, under a heading for each group.

const HEADING_PX = 21;
/** The least width, the height and the gap of a tile that shows a name and every card. */
const TILE = { width: 90, height: 55, gap: 5 };
/** Sides of a compact cell with its gap, largest first. Below the last, a mark could not be told. */
const DOT_PX = [28, 22, 18, 14, 12, 10, 8, 7, 6, 5];
/** Tiles are chosen while they take no more screens than this. */
const TILE_SCREENS = 2;

const collator = new Intl.Collator("en", { numeric: true });

function hardware({ gpus }) {
  return gpus.length ? `${gpus.length} × ${gpus[0].model || "GPU"}` : "No GPUs";
}

/** As [name, nodes], by the value of a label, or else by hardware with the most cards first. */
export function group(nodes, label) {
  const value = ({ labels }) => (Object.hasOwn(labels, label) ? `${label}=${labels[label]}` : `no ${label}`);
  const groups = [...Map.groupBy(nodes, label ? value : hardware)];
  const cards = ([, members]) => (label ? 0 : members[0].gpus.length);
  return groups.sort((a, b) => cards(b) - cards(a) || collator.compare(a[0], b[0]));
}

/** Gives each node a `stem`: its host, less the end that they all have in common. */
export function shorten(nodes) {
  let end = nodes.length > 1 ? nodes[0].host : "";
  for (const { host } of nodes) while (!host.endsWith(end)) end = end.slice(1);
  for (const node of nodes) node.stem = end ? `${node.host.slice(0, -end.length)}…` : node.host;
}

/** Small groups share a line. Each row is a run of cells: { x, y, nodes }. */
function arrange(groups, width, cell) {
  const columns = Math.max(1, Math.floor((width + cell.gap) / (cell.width + cell.gap)));
  const [across, down] = [cell.isTile ? (width + cell.gap) / columns : cell.width + cell.gap, cell.height + cell.gap];
  // A heading needs room, and so does the space between two groups of compact cells.
  const [least, between] = [Math.ceil(150 / across), cell.isTile ? 0 : Math.ceil(14 / across)];
  const [headings, rows] = [[], []];
  let [column, top, bottom] = [0, 0, 0];
  for (const [name, nodes] of groups) {
    const taken = Math.min(columns, Math.max(nodes.length, least));
    if (column + taken > columns) [column, top] = [0, bottom + 2];
    const x = column * across;
    headings.push({ x, y: top, width: taken * across - 8, name, count: nodes.length });
    for (let at = 0; at < nodes.length; at += columns) {
      rows.push({ x, y: top + HEADING_PX + (at / columns) * down, nodes: nodes.slice(at, at + columns) });
    }
    [column, bottom] = [column + taken + between, Math.max(bottom, rows.at(-1).y + down)];
  }
  return {
    headings,
    rows,
    across,
    down,
    height: bottom - cell.gap,
    cell: { ...cell, width: across - cell.gap },
  };
}

export function layOut(groups, width, height, zoom) {
  const tiles = zoom !== "dots" && arrange(groups, width, { ...TILE, isTile: true });
  if (tiles && (zoom === "tiles" || tiles.height <= TILE_SCREENS * height)) return tiles;
  for (const side of DOT_PX) {
    const gap = side > 10 ? 2 : 1;
    const dots = arrange(groups, width, { width: side - gap, height: side - gap, gap });
    if (dots.height <= height || side === DOT_PX.at(-1)) return dots;
  }
}

export function nodeAt({ rows, across, down }, x, y) {
  const row = rows.find((row) => y >= row.y && y < row.y + down && x >= row.x && x < row.x + row.nodes.length * across);
  return row?.nodes[Math.floor((x - row.x) / across)];
}

export function placeOf({ rows, across }, name) {
  for (const row of rows) {
    const at = row.nodes.findIndex((node) => node.name === name);
    if (at >= 0) return { x: row.x + at * across, y: row.y, node: row.nodes[at] };
  }
}

/** The node nearest to `x` in the row that is `steps` rows below `y`, or as far as there are rows. */
export function nodeBelow({ rows, across }, { x, y }, steps) {
  const levels = [...new Set(rows.map((row) => row.y))];
  const level = levels[Math.max(0, Math.min(levels.length - 1, levels.indexOf(y) + steps))];
  const row = rows.findLast((row) => row.y === level && row.x <= x + 1);
  return row.nodes[Math.min(row.nodes.length - 1, Math.round((x - row.x) / across))];
}
