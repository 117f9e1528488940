// Builds elements. A string always becomes a text node, so no name can become markup.

export const $ = (id) => document.getElementById(id);

/**
 * `h("span.soft", { title }, "text", element, [more])`. A plain object sets properties. Children that are null or false
 * are left out.
 */
export function h(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  for (const child of children.flat(Infinity)) {
    if (child?.constructor === Object) {
      const { style, dataset, ...properties } = child;
      Object.assign(element, properties);
      Object.assign(element.style, style);
      Object.assign(element.dataset, dataset);
    } else if (child != null && child !== false) {
      element.append(child);
    }
  }
  return element;
}

export const chip = (tone, text) => h(`span.chip.${tone}`, text);

export const chips = (texts) =>
  texts.length > 0 &&
  h(
    "span.chips",
    texts.map((text) => chip("quiet", text)),
  );

export const cssPercent = (fraction) => `${(100 * fraction).toFixed(2)}%`;

export const meter = (tone, fraction) =>
  h(`span.meter.${tone}`, h("i", { style: { width: cssPercent(Math.min(1, fraction || 0)) } }));

/** A cell of a list, with a line of small print. What is cut off shows under the pointer. */
export const cell = (text, small = "") =>
  h("span", h("span", text, typeof text === "string" && { title: text }), small && h("small", { title: small }, small));

export function table(heads, rows) {
  const row = (tag, cells) =>
    h(
      "tr",
      cells.map((it) => h(tag, it)),
    );
  return h(
    "div.scroll",
    h(
      "table",
      h("thead", row("th", heads)),
      h(
        "tbody",
        rows.map((cells) => row("td", cells)),
      ),
    ),
  );
}

/** Names with their values, less those that have none. */
export const facts = (entries) =>
  h(
    "dl",
    Object.entries(entries).map(([name, value]) => Boolean(value) && [h("dt", name), h("dd", value)]),
  );

function copyAttributes(old, fresh) {
  for (const { name } of [...old.attributes]) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    // The page's policy forbids setting it as an attribute.
    if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
}

/**
 * Changes only what differs, so that focus, a selection and a click under way outlast a redraw. A link never becomes one
 * to something else, which such a click would open.
 */
export function fill(parent, ...children) {
  const isKept = (old, fresh) => old.tagName && old.tagName === fresh.tagName && old.dataset.key === fresh.dataset.key;
  const patch = (old, fresh) => {
    while (old.childNodes.length > fresh.childNodes.length) old.lastChild.remove();
    [...fresh.childNodes].forEach((child, at) => {
      const before = old.childNodes[at];
      if (!before) return old.append(child);
      if (before.isEqualNode(child)) return;
      if (!isKept(before, child)) return before.replaceWith(child);
      copyAttributes(before, child);
      patch(before, child);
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
  if (canvas.width !== across || canvas.height !== down) Object.assign(canvas, { width: across, height: down });
  const pen = canvas.getContext("2d");
  pen.reset();
  pen.scale(devicePixelRatio, devicePixelRatio);
  return { pen, width, height };
}

/** A test for a lower-case text: it must hold every word that was typed. */
export function matcher(typed) {
  const words = typed.toLowerCase().split(/\s+/).filter(Boolean);
  return words.length ? (text) => words.every((word) => text.includes(word)) : null;
}
