// A scrolling list that builds only the rows in view, and works by keyboard.

import { fill, h } from "./dom.js";

const ROW_PX = 44;

export class List {
  items = [];
  /** The key of the row that the keyboard is on. */
  #current = null;

  /** `key`, `cells` and `open` each take an item. */
  constructor(element, { key, cells, open }) {
    Object.assign(this, { element, key, cells, open, body: element.appendChild(h("div")) });
    Object.assign(element, { tabIndex: 0, role: "listbox" });
    element.addEventListener("scroll", () => this.#draw());
    element.addEventListener("keydown", (event) => this.#press(event));
    // Rows move while the button is down, so the one that was aimed at is noted first.
    let aimed;
    element.addEventListener(
      "pointerdown",
      ({ target }) => (aimed = this.items[target.closest(".row")?.ariaPosInSet - 1]),
    );
    element.addEventListener("click", () => {
      if (!aimed) return;
      this.#current = key(aimed);
      open(aimed);
    });
  }

  /** If it is scrolled, the rows in view stay where they are. */
  show(items, emptyText) {
    const top = this.element.scrollTop;
    const anchors = top > 0 && items !== this.items ? this.visible().map(this.key) : [];
    Object.assign(this, { items, emptyText });
    this.body.style.height = `${items.length * ROW_PX}px`;
    for (const [offset, anchor] of anchors.entries()) {
      const at = this.#find(anchor);
      if (at < 0) continue;
      this.element.scrollTop = (at - offset) * ROW_PX + (top % ROW_PX);
      break;
    }
    this.#draw();
  }

  visible() {
    return this.items.slice(this.#first(), this.#first() + this.#page() + 2);
  }

  #first = () => Math.floor(this.element.scrollTop / ROW_PX);
  #page = () => Math.floor(this.element.clientHeight / ROW_PX);
  #find = (key) => this.items.findIndex((item) => this.key(item) === key);

  #draw() {
    const first = this.#first();
    const rows = this.visible().map((item, offset) => {
      const row = h("div.row", this.cells(item));
      Object.assign(row, {
        role: "option",
        ariaPosInSet: first + offset + 1,
        ariaSetSize: this.items.length,
      });
      Object.assign(row.style, { top: `${(first + offset) * ROW_PX}px`, height: `${ROW_PX}px` });
      if (this.key(item) === this.#current)
        Object.assign(row, { ariaSelected: true, id: `${this.element.id}-${this.#current}` });
      return row;
    });
    fill(this.body, rows.length ? rows : h("p.empty", this.emptyText));
    this.element.setAttribute("aria-activedescendant", rows.find((row) => row.id)?.id ?? "");
  }

  #press(event) {
    const [at, page] = [this.#find(this.#current), this.#page()];
    const moves = {
      ArrowDown: 1,
      ArrowUp: -1,
      PageDown: page,
      PageUp: -page,
      Home: -Infinity,
      End: Infinity,
    };
    if (!(event.key in moves || event.key === "Enter") || !this.items.length) return;
    event.preventDefault();
    if (event.key === "Enter") return at >= 0 && this.open(this.items[at]);
    const wanted = at < 0 && Number.isFinite(moves[event.key]) ? this.#first() : at + moves[event.key];
    const next = Math.max(0, Math.min(this.items.length - 1, wanted));
    this.#current = this.key(this.items[next]);
    const { scrollTop, clientHeight } = this.element;
    this.element.scrollTop = Math.min(next * ROW_PX, Math.max(scrollTop, (next + 1) * ROW_PX - clientHeight));
    this.#draw();
  }
}
