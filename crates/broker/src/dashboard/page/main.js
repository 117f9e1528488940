// Starts the page: signs in, follows the broker, and redraws when something has changed.

import { Allocations } from "./allocations.js";
import { call, poll, token } from "./api.js";
import { Bookings } from "./bookings.js";
import { Charts } from "./charts.js";
import { Detail } from "./detail.js";
import { $, readPalette, say } from "./dom.js";
import { Feed } from "./feed.js";
import { offerFit } from "./fit.js";
import { clock, count } from "./format.js";
import { NodeMap } from "./map.js";
import { Queue } from "./queue.js";
import { MAX_ALLOCATIONS, store } from "./store.js";
import { Follower } from "./stream.js";
import { drawSummary } from "./summary.js";
import { Tenants } from "./tenants.js";

const THEME = "allot-theme";
/** Why the last token was dropped. It outlasts the reload that clears what the token had shown. */
const REFUSED = "allot-refused";
/** Events are gathered for this long, or for longer if redraws would take over a fifth of the time. */
const LEAST_REST_MS = 100;
const REST_FACTOR = 4;
const POLL_MS = 1000;
const TENANTS_POLL_MS = 2000;
const REPORT_POLL_MS = 3000;
const LINK = {
  connecting: ["quiet", "Connecting"],
  live: ["good", "Live"],
  flooded: ["warn", "Snapshots only"],
  unhealthy: ["bad", "Not deciding"],
  lost: ["bad", "Disconnected"],
};

const main = document.querySelector("main");
const detail = new Detail();
const [charts, allocations, feed] = [new Charts(), new Allocations(detail), new Feed(detail)];
const [queue, tenants, follower] = [new Queue(detail, feed), new Tenants(), new Follower(feed)];
const panels = [charts, new NodeMap(detail), queue, new Bookings(), tenants, allocations, feed, detail];

function banner(id, text) {
  say($(id), text || "");
  $(id).hidden = !text;
}

function drawLink() {
  const { state, cause, heardAt } = follower;
  $("link").className = `link ${LINK[state][0]}`;
  say($("link"), LINK[state][1]);
  document.body.classList.toggle("stale", state === "lost");
  document.title = store.isDemo ? "Allotment (demo)" : "Allotment";
  $("demo").hidden = !store.isDemo;
  const since = heardAt ? ` This is how things stood at ${clock(heardAt)}.` : "";
  banner(
    "lost",
    {
      lost: `Lost the broker: ${cause}.${since} Trying again.`,
      unhealthy: "The broker cannot write its journal, so it refuses changes. See its log.",
    }[state],
  );
  const notices = [
    state === "flooded" &&
      "Events come faster than a page can follow, so it shows snapshots, and the feed has gaps.",
    store.massSilence && "Most nodes are silent. The broker suspects the network, and declares none lost.",
    store.cluster.isPartial && `The page lists no more than ${count(MAX_ALLOCATIONS)} allocations.`,
  ];
  banner("notice", notices.filter(Boolean).join(" "));
}

let [isDue, restUntil] = [false, 0];

function draw() {
  const began = performance.now();
  isDue = false;
  drawLink();
  if (main.hidden) return;
  drawSummary();
  panels.forEach((panel) => panel.draw());
  restUntil = performance.now() + Math.max(LEAST_REST_MS, REST_FACTOR * (performance.now() - began));
}

store.changed = () => {
  if (!isDue) setTimeout(() => requestAnimationFrame(draw), restUntil - performance.now());
  isDue = true;
};

function applyTheme() {
  document.documentElement.dataset.theme = $("theme").value = localStorage.getItem(THEME) ?? "";
  readPalette();
  store.changed();
}

async function greet() {
  const caller = await call("GetCaller");
  const { role, tenant } = (store.rights = caller.rights);
  say($("who"), `${caller.name} · ${role}${tenant ? ` of ${tenant}` : ""}`);
  $("sign-out").hidden = !token.get();
  if (!main.hidden) return;
  main.hidden = false;
  poll(POLL_MS, () => charts.refresh());
  poll(POLL_MS, () => allocations.measure());
  poll(POLL_MS, () => queue.refresh());
  poll(TENANTS_POLL_MS, () => tenants.refresh());
  poll(REPORT_POLL_MS, () => detail.refreshReport());
}

function signOut(why = "") {
  token.forget();
  sessionStorage.setItem(REFUSED, why);
  location.reload();
}

function askForToken(why) {
  follower.state = "connecting";
  store.changed();
  $("link").hidden = main.hidden = true;
  $("sign-in").hidden = false;
  say($("refused"), why ?? "");
  sessionStorage.removeItem(REFUSED);
  $("token").focus();
}

$("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = $("token").value.trim();
  // A header cannot carry other characters.
  if (!/^[!-~]+$/.test(text))
    return say($("refused"), "That is not a token; paste it whole, with nothing around it.");
  token.set(text);
  location.reload();
});
$("sign-out").addEventListener("click", () => signOut());
$("theme").addEventListener("change", () => {
  localStorage.setItem(THEME, $("theme").value);
  applyTheme();
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", applyTheme);
main.addEventListener("input", store.changed);
addEventListener("resize", store.changed);
applyTheme();
offerFit();

const refusal = await follower.run(greet);
const isUnknown = refusal.code === "unauthenticated";
if (token.get() || (isUnknown && !main.hidden)) signOut(refusal.message);
else askForToken(isUnknown ? sessionStorage.getItem(REFUSED) : refusal.message);
