// The address says what is shown: `#/jobs/17?task=3&node=n1`. It lies in the fragment, so it works behind any proxy.

import { h } from "./dom.js";

/** The parameters that open the drawer, over any page. */
export const SUBJECTS = ["node", "allocation", "request", "booking"];

export function url(path, parameters = {}) {
  const query = `${new URLSearchParams(Object.entries(parameters).filter(([, value]) => value != null && value !== ""))}`;
  return `#/${path}${query && "?"}${query}`;
}

export const route = {
  path: "",
  parameters: {},
  /** Called when the address has changed. */
  changed: () => {},

  get: (name) => route.parameters[name] ?? "",
  /** This address, with some parameters changed or removed. */
  with: (changes) => url(route.path, { ...route.parameters, ...changes }),

  /** Back returns from it. */
  go(address) {
    history.pushState(null, "", address);
    route.read();
  },

  /** For filters, through whose every letter Back should not go. */
  set(changes) {
    history.replaceState(null, "", route.with(changes));
    route.read();
  },

  read() {
    const [, path, query] = /^#?\/?([^?]*)\??(.*)$/.exec(location.hash);
    Object.assign(route, { path, parameters: Object.fromEntries(new URLSearchParams(query)) });
    route.changed();
  },
};

/** Without a kind, it closes the drawer. */
export const subjectUrl = (kind, key) =>
  route.with(Object.fromEntries(SUBJECTS.map((it) => [it, it === kind ? key : null])));

export const link = (href, ...children) => h("a", { href, dataset: { key: href } }, ...children);

export const subjectLink = (kind, key) => link(subjectUrl(kind, key), key);

export const jobUrl = (id, task) => url(`jobs/${id}`, { task });

const fallback = (control) => control.dataset.default ?? control.options?.[0].value ?? "";

/** A control with `data-param` shows that parameter. */
export function showParameters(page) {
  for (const control of page.querySelectorAll("[data-param]")) {
    const value = route.get(control.dataset.param) || fallback(control);
    if (control.value !== value) control.value = value;
    if (control.selectedIndex < 0) control.value = fallback(control);
  }
}

addEventListener("input", ({ target }) => {
  if (target.dataset.param)
    route.set({ [target.dataset.param]: target.value === fallback(target) ? null : target.value });
});
addEventListener("popstate", route.read);
