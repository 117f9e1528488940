// Scrolling lists that build only the rows in view.

import { fill, h } from "./dom.js";
import { route } from "./route.js";

export class Rows {
  items = [];

  /** `key` and `row` each take an item. The style sheet's `--row` is a row's height. */
  constructor(element, { key, row }) {
    Object.assign(this, { element, key, row, body: element.appendChild(h("div")) });
    element.addEventListener("scroll", () => this.draw());
  }

  /** If it is scrolled, the rows in view stay where they are. */
  show(items, emptyText) {
    const top = this.element.scrollTop;
    this.rowPx = parseInt(getComputedStyle(this.element).getPropertyValue("--row"));
    const anchors = top > 0 && items !== this.items ? this.visible().map(this.key) : [];
    Object.assign(this, { items, emptyText });
    this.body.style.height = items.length ? `${items.length * this.rowPx}px` : "";
    for (const [offset, anchor] of anchors.entries()) {
      const at = this.find(anchor);
      if (at < 0) continue;
      this.element.scrollTop = (at - offset) * this.rowPx + (top % this.rowPx);
      break;
    }
    this.draw();
  }

  first = () => Math.floor(this.element.scrollTop / this.rowPx);
  page = () => Math.floor(this.element.clientHeight / this.rowPx);
  find = (key) => this.items.findIndex((item) => this.key(item) === key);
  visible = () => this.items.slice(this.first(), this.first() + this.page() + 2);
  /** Whether more rows, if there are any, will soon be wanted. */
  isNearEnd = () => this.first() + 2 * this.page() >= this.items.length;

  draw() {
    const first = this.first();
    const rows = this.visible().map((item, offset) => {
      const row = Object.assign(this.row(item), { ariaPosInSet: first + offset + 1, ariaSetSize: this.items.length });
      row.style.top = `${(first + offset) * this.rowPx}px`;
      return row;
    });
    fill(this.body, rows.length ? rows : h("p.empty", this.emptyText));
  }
}

/** Its rows are links, and it works by keyboard. */
export class List extends Rows {
  /** The key of the row that the keyboard is on. */
  #current = null;

  /** `cells` and `href` take an item. A row without an address leads nowhere. */
  constructor(element, { heads, key, cells, href, isChosen }) {
    const row = (item) => {
      const [address, isCurrent] = [href(item), key(item) === this.#current];
      const properties = { role: "option", tabIndex: -1, draggable: false, ariaSelected: isCurrent };
      const tag = isChosen?.(item) ? "a.row.chosen" : "a.row";
      return h(
        tag,
        properties,
        address ? { href: address } : null,
        isCurrent && { id: `${element.id}-current` },
        cells(item),
      );
    };
    super(element, { key, row });
    this.href = href;
    if (heads)
      element.before(
        h(
          "div.row.head",
          { ariaHidden: true },
          heads.map((name) => h("span", name)),
        ),
      );
    Object.assign(element, { tabIndex: 0, role: "listbox" });
    element.setAttribute("aria-activedescendant", `${element.id}-current`);
    element.addEventListener("keydown", (event) => this.#press(event));
    // Rows move while the button is down, so the one that was aimed at is noted first.
    let aimed;
    const under = ({ target }) => this.items[target.closest(".row")?.ariaPosInSet - 1];
    element.addEventListener("pointerdown", (event) => (aimed = under(event)));
    element.addEventListener("click", (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      this.#open(event.detail ? aimed : under(event));
    });
  }

  #open(item) {
    if (!item || !this.href(item)) return;
    this.#current = this.key(item);
    route.go(this.href(item));
  }

  #press(event) {
    const [at, page, { rowPx, element }] = [this.find(this.#current), this.page(), this];
    const moves = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, Home: -Infinity, End: Infinity };
    if (!(event.key in moves || event.key === "Enter") || !this.items.length) return;
    event.preventDefault();
    if (event.key === "Enter") return this.#open(this.items[at]);
    const wanted = at < 0 && Number.isFinite(moves[event.key]) ? this.first() : at + moves[event.key];
    const next = Math.max(0, Math.min(this.items.length - 1, wanted));
    this.#current = this.key(this.items[next]);
    element.scrollTop = Math.min(next * rowPx, Math.max(element.scrollTop, (next + 1) * rowPx - element.clientHeight));
    this.draw();
  }
}
