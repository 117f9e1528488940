// Amounts, times and states, in words.

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
const EXACT = new Intl.NumberFormat("en", { maximumFractionDigits: 3 });
const ROUGH = new Intl.NumberFormat("en", {
  maximumFractionDigits: 0,
  maximumSignificantDigits: 3,
  roundingPriority: "morePrecision",
});
const timeFormat = (options) => new Intl.DateTimeFormat("en", { ...options, hourCycle: "h23" }).format;

export const MINUTE_MS = 60_000;

export const count = EXACT.format;
/** For what is measured or summed: three digits, or the whole number. */
export const rough = ROUGH.format;
export const millis = (number) => count(number / 1000);
export const clock = timeFormat({ timeStyle: "medium" });
export const hourAndMinute = timeFormat({ timeStyle: "short" });
export const day = timeFormat({ month: "short", day: "numeric" });
export const dayAndTime = timeFormat({ dateStyle: "medium", timeStyle: "short" });
export const moment = timeFormat({ dateStyle: "medium", timeStyle: "medium" });
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const words = (name) => (name ?? "unknown").replaceAll("_", " ");
export const pairs = (map) =>
  Object.entries(map)
    .map(([key, value]) => `${key}=${value}`)
    .sort();
/** As a shell would take it. */
export const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
/** Leaves out the parts that are empty or false. */
export const joined = (parts, between = " · ") => parts.filter(Boolean).join(between);

/** Only nothing is 0%, and only all is 100%. */
export function percent(fraction) {
  const whole = Math.round(100 * fraction);
  return whole === 0 && fraction > 0 ? "<1%" : whole === 100 && fraction < 1 ? ">99%" : `${whole}%`;
}

const power = (bytes) => Math.max(0, Math.floor(Math.log2(bytes) / 10));
export const roughSize = (bytes) => `${rough(bytes / 1024 ** power(bytes))} ${UNITS[power(bytes)]}`;

/** Exact where a few digits allow it, and otherwise marked as rounded. */
export function size(bytes) {
  const inUnit = (at) => bytes / 1024 ** at;
  const at = [power(bytes), power(bytes) - 1].find((at) => Number.isInteger(inUnit(at) * 8) && inUnit(at) < 10_000);
  return at == null ? `≈${roughSize(bytes)}` : `${count(inUnit(at))} ${UNITS[at]}`;
}

export const RESOURCES = { cpu_millis: "CPUs", memory_bytes: "Memory", gpu_millis: "GPUs" };

export const amount = (resource, number) => (resource === "memory_bytes" ? size(number) : millis(number));
export const measured = (resource, number) => (resource === "memory_bytes" ? roughSize(number) : rough(number / 1000));

/** Of two amounts in words. A unit that they share is said once. */
export function share(part, whole) {
  const [number, unit] = part.split(" ");
  return `${unit === whole.split(" ")[1] || number === "0" ? number : part} of ${whole}`;
}

/** Sorts node-2 before node-10. */
export const sortKey = (name) => name.replace(/\d+/g, (digits) => digits.padStart(20, "0"));

export function amounts({ cpu_millis, memory_bytes, gpu_millis }) {
  const counted = (number, noun) => number && `${millis(number)} ${noun}${number === 1000 ? "" : "s"}`;
  return joined([counted(cpu_millis, "CPU"), memory_bytes && size(memory_bytes), counted(gpu_millis, "GPU")], ", ");
}

export function duration(ms) {
  const seconds = Math.max(0, Math.floor(ms / 1000));
  const parts = [
    [seconds / 86400, "d"],
    [(seconds / 3600) % 24, "h"],
    [(seconds / 60) % 60, "m"],
    [seconds % 60, "s"],
  ];
  const first = parts.findIndex(([number]) => number >= 1);
  if (first < 0) return "0s";
  const shown = parts.slice(first, first + 2).filter(([number]) => number >= 1);
  return shown.map(([number, unit]) => Math.floor(number) + unit).join("");
}

export const endTone = (reason) => (["released", "cancelled"].includes(reason) ? "quiet" : "warn");

export const holder = ({ tenant, user }) => (user ? `${tenant}/${user}` : tenant);

/** Each once. */
export const nodeNames = (placements) => [...new Set(placements.map(({ node }) => node))];

export function nodesOf({ placements }) {
  const names = nodeNames(placements);
  return names.length > 1 ? `${names[0]} +${names.length - 1}` : (names[0] ?? "no node");
}

export const NODE_TONES = { ready: "good", suspect: "warn", lost: "bad", drained: "quiet" };
/** A drained node is not ready for work, though its agent is heard. */
export const states = ({ state, drained }) =>
  !drained ? [state] : state === "ready" ? ["drained"] : [state, "drained"];

const VERDICTS = {
  InProgress: ["quiet", "watching"],
  Stopping: ["quiet", "stopping"],
  NoIssuesFound: ["good", "no issues"],
  IssuesFound: ["warn", "issues found"],
  Stopped: ["quiet", "could not judge"],
  Error: ["bad", "error"],
};

export const verdictWords = ({ status }) => VERDICTS[status] ?? ["quiet", "unknown"];

/** What an operator should know of an allocation, gravest first, as [tone, text]. */
export function troubles({ revoked, alerts, verdicts }) {
  const found = verdicts.filter(({ status }) => status === "IssuesFound" || status === "Error");
  return [
    ...(revoked ? [["bad", "revoked"]] : []),
    ...alerts.map(({ kind }) => [kind === "idle" ? "warn" : "bad", words(kind)]),
    ...found.map((verdict) => [verdictWords(verdict)[0], verdict.name]),
  ];
}

export const asked = (request) =>
  joined(
    [
      amounts(request.asked),
      ...pairs(request.asked.resources),
      ...pairs(request.pools),
      request.exclusive && "exclusive",
    ],
    ", ",
  );

const WAIT_REASONS = {
  resources: ["info", "for resources"],
  behind: ["quiet", "behind others"],
  quota: ["warn", "for its quota"],
  nodes: ["bad", "for nodes"],
  booking: ["info", "for a booking"],
};

export const waitWords = ({ reason }) => WAIT_REASONS[reason] ?? ["quiet", words(reason)];

/** The terms on which an allocation is held, or a request asks. */
export const marks = ({ borrowed, preemptible, booking, job_id }) =>
  [
    borrowed && "borrowed",
    preemptible && "preemptible",
    booking && `booking ${booking}`,
    job_id && `job ${job_id}`,
  ].filter(Boolean);
