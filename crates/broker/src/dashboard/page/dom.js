// Builds elements. A string always becomes a text node, so no name can become markup.

export const $ = (id) => document.getElementById(id);

/** `h("span.soft", "text", element, [more])`. Children that are null or false are left out. */
export function h(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  element.append(...children.flat(2).filter((child) => child != null && child !== false));
  return element;
}

export const chip = (tone, text) => h(`span.chip.${tone}`, text);

export function meter(tone, fraction) {
  const bar = h("i");
  bar.style.width = `${Math.round(100 * Math.min(1, fraction || 0))}%`;
  return h(`span.meter.${tone}`, bar);
}

export function table(heads, rows) {
  const row = (tag, cells) =>
    h(
      "tr",
      cells.map((cell) => h(tag, cell)),
    );
  return h(
    "table",
    h("thead", row("th", heads)),
    h(
      "tbody",
      rows.map((cells) => row("td", cells)),
    ),
  );
}

/** A button that opens the detail of a node, an allocation or a waiting request. */
export function opener(kind, key) {
  const button = h("button.plain", key);
  Object.assign(button.dataset, { kind, key });
  return button;
}

/** Changes only what differs, so that focus, a selection and a click under way outlast a redraw. */
export function fill(parent, ...children) {
  const patch = (old, fresh) => {
    while (old.childNodes.length > fresh.childNodes.length) old.lastChild.remove();
    [...fresh.childNodes].forEach((child, at) => {
      const before = old.childNodes[at];
      if (!before) old.append(child);
      else if (before.isEqualNode(child)) return;
      else if (before.cloneNode().isEqualNode(child.cloneNode())) patch(before, child);
      else before.replaceWith(child);
    });
  };
  patch(parent, h("div", ...children));
}

export function say(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

const COLOURS = "card tile line track text soft granted used warn flag reserved bad".split(" ");

/** The style sheet's colours as the theme resolves them, for a canvas. */
export const palette = {};

export function readPalette() {
  const probe = document.body.appendChild(h("i"));
  for (const name of COLOURS) {
    probe.style.color = `var(--${name})`;
    palette[name] = getComputedStyle(probe).color;
  }
  palette.font = getComputedStyle(probe).fontFamily;
  probe.remove();
}

/** A cleared context whose unit is the CSS pixel. */
export function surface(canvas) {
  const { clientWidth: width, clientHeight: height } = canvas;
  const [across, down] = [width, height].map((length) => Math.round(length * devicePixelRatio));
  if (canvas.width !== across || canvas.height !== down)
    Object.assign(canvas, { width: across, height: down });
  const pen = canvas.getContext("2d");
  pen.reset();
  pen.scale(devicePixelRatio, devicePixelRatio);
  return { pen, width, height };
}

/** A test for a lower-case text: it must hold every word that was typed. */
export function matcher(input) {
  const words = input.value.toLowerCase().split(/\s+/).filter(Boolean);
  return words.length ? (text) => words.every((word) => text.includes(word)) : null;
}
