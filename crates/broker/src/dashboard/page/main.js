// Starts the page: signs in, follows the broker, and draws what the address names whenever something has changed.

import { Allocations } from "./allocations.js";
import { call, token } from "./core/api.js";
import { $, readPalette, say } from "./core/dom.js";
import { clock, count } from "./core/format.js";
import { route, showParameters, url } from "./core/route.js";
import { MAX_ALLOCATIONS, store } from "./core/store.js";
import { Follower } from "./core/stream.js";
import { Drawer } from "./drawer/drawer.js";
import { History } from "./history.js";
import { Job } from "./jobs/job.js";
import { Jobs } from "./jobs/jobs.js";
import { Charts } from "./overview/charts.js";
import { Feed } from "./overview/feed.js";
import { Fit } from "./overview/fit.js";
import { NodeMap } from "./overview/map.js";
import { Queue } from "./overview/queue.js";
import { Summary } from "./overview/summary.js";
import { Bookings } from "./timeline/bookings.js";
import { Timeline } from "./timeline/timeline.js";
import { Tenants } from "./usage/tenants.js";
import { Usage } from "./usage/usage.js";

const THEME = "allot-theme";
/** Why the last token was dropped. It outlasts the reload that clears what the token had shown. */
const REFUSED = "allot-refused";
/** Events are gathered for this long, or for longer if redraws would take over a fifth of the time. */
const LEAST_REST_MS = 100;
const REST_FACTOR = 4;
const LINK = {
  connecting: ["quiet", "Connecting"],
  live: ["good", "Live"],
  flooded: ["warn", "Snapshots only"],
  unhealthy: ["bad", "Not deciding"],
  lost: ["bad", "Disconnected"],
};

/** Each panel can `draw`, and may want to know when its page is entered or left. */
const PAGES = [
  { path: /^jobs\/\d{1,9}$/, name: "job", tab: "jobs", panels: [new Job()] },
  { path: /^jobs$/, name: "jobs", panels: [new Jobs()] },
  { path: /^allocations$/, name: "allocations", panels: [new Allocations()] },
  { path: /^timeline$/, name: "timeline", panels: [new Timeline(), new Bookings()] },
  { path: /^history$/, name: "history", panels: [new History()] },
  { path: /^usage$/, name: "usage", panels: [new Usage(), new Tenants()] },
  {
    path: /^$/,
    name: "overview",
    tab: "",
    panels: [new Charts(), new Summary(), new NodeMap(), new Fit(), new Queue(), new Feed()],
  },
  { path: /^/, name: "unknown", panels: [] },
];
const [main, drawer, follower] = [document.querySelector("main"), new Drawer(), new Follower()];
let [page, isDue, restUntil] = [null, false, 0];

function banner(selector, text) {
  for (const element of document.querySelectorAll(selector)) {
    say(element, text || "");
    element.hidden = !text;
  }
}

function drawLink() {
  const { state, cause, heardAt } = follower;
  $("link").className = `toned dotted ${LINK[state][0]}`;
  say($("link"), LINK[state][1]);
  document.body.classList.toggle("stale", state === "lost");
  $("demo").hidden = !store.isDemo;
  const since = heardAt ? ` This is how things stood at ${clock(heardAt)}.` : "";
  const outages = {
    lost: `Lost the broker: ${cause}.${since} Trying again.`,
    unhealthy: "The broker cannot write its journal, so it refuses changes. See its log.",
  };
  banner(".outage", outages[state]);
  const notices = [
    state === "flooded" && "Events come faster than a page can follow, so it shows snapshots, and the feed has gaps.",
    store.massSilence && "Most nodes are silent. The broker suspects the network, and declares none lost.",
    store.cluster.isPartial && `The page lists no more than ${count(MAX_ALLOCATIONS)} allocations.`,
  ];
  banner("#notice", notices.filter(Boolean).join(" "));
}

function draw() {
  const began = performance.now();
  drawLink();
  // Before the first snapshot, an empty page would pass for an empty cluster.
  main.hidden = !store.ledger || !$("sign-in").hidden;
  if (main.hidden) return;
  page.panels.forEach((panel) => panel.draw());
  drawer.draw();
  const place =
    page.name === "job" ? `Job ${route.path.split("/")[1]}` : document.querySelector("nav [aria-current=true]")?.text;
  document.title = [
    $("drawer").open && $("drawer-title").textContent,
    place,
    store.isDemo ? "Allotment (demo)" : "Allotment",
  ]
    .filter(Boolean)
    .join(" · ");
  restUntil = performance.now() + Math.max(LEAST_REST_MS, REST_FACTOR * (performance.now() - began));
}

store.changed = () => {
  const drawDue = () => {
    isDue = false;
    draw();
  };
  if (!isDue) setTimeout(() => requestAnimationFrame(drawDue), restUntil - performance.now());
  isDue = true;
};

route.changed = () => {
  $("confirm").close();
  const next = PAGES.find(({ path }) => path.test(route.path));
  if (next !== page) {
    page?.panels.forEach((panel) => panel.leave?.());
    page = next;
    for (const { name } of PAGES) $(`${name}-page`).hidden = name !== page.name;
    for (const tab of document.querySelectorAll("nav a")) tab.ariaCurrent = tab.hash === url(page.tab ?? page.name);
    page.panels.forEach((panel) => panel.enter?.());
    scrollTo(0, 0);
  }
  showParameters($(`${page.name}-page`));
  draw();
};

function applyTheme() {
  document.documentElement.dataset.theme = $("theme").value = localStorage.getItem(THEME) ?? "";
  readPalette();
  store.changed();
}

async function greet() {
  store.caller = await call("GetCaller");
  const { role, tenant } = store.caller.rights;
  say($("who"), `${store.caller.name} · ${role}${tenant ? ` of ${tenant}` : ""}`);
  $("sign-out").hidden = !token.get();
}

function signOut(why = "") {
  token.forget();
  sessionStorage.setItem(REFUSED, why);
  location.reload();
}

function askForToken(why) {
  follower.state = "connecting";
  $("link").hidden = document.querySelector("nav").hidden = true;
  $("sign-in").hidden = false;
  draw();
  say($("refused"), why ?? "");
  sessionStorage.removeItem(REFUSED);
  $("token").focus();
}

$("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = $("token").value.trim();
  // A header cannot carry other characters.
  if (!/^[!-~]+$/.test(text)) return say($("refused"), "That is not a token; paste it whole, with nothing around it.");
  token.set(text);
  location.reload();
});
$("sign-out").addEventListener("click", () => signOut());
$("theme").addEventListener("change", () => {
  localStorage.setItem(THEME, $("theme").value);
  applyTheme();
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", applyTheme);
for (const name of ["input", "resize"]) addEventListener(name, () => store.changed());
setInterval(store.changed, 1000);
applyTheme();
route.read();

const refusal = await follower.run(greet);
const isUnknown = refusal.code === "unauthenticated";
if (token.get() || (isUnknown && store.caller)) signOut(refusal.message);
else askForToken(isUnknown ? sessionStorage.getItem(REFUSED) : refusal.message);
