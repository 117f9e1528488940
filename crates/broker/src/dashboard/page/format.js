// Amounts, times and states, in words.

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
const COARSE = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const FINE = new Intl.NumberFormat("en", { maximumFractionDigits: 3 });
const CLOCK = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" });
const CALENDAR = new Intl.DateTimeFormat("en", { dateStyle: "medium", timeStyle: "short", hourCycle: "h23" });

export const count = (number) => COARSE.format(number);
export const millis = (number) => FINE.format(number / 1000);
export const clock = (unixMs) => CLOCK.format(unixMs);
export const dayAndTime = (unixMs) => CALENDAR.format(unixMs);
export const percent = (fraction) => `${Math.round(100 * fraction)}%`;
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const words = (name) => (name ?? "unknown").replaceAll("_", " ");
export const pairs = (map) => Object.entries(map).map(([key, value]) => `${key}=${value}`);

const power = (bytes) => Math.max(0, Math.floor(Math.log2(bytes) / 10));
export const size = (bytes) => `${count(bytes / 1024 ** power(bytes))} ${UNITS[power(bytes)]}`;

export const RESOURCES = { cpu_millis: "CPUs", memory_bytes: "Memory", gpu_millis: "GPUs" };

export const amount = (resource, number) => (resource === "memory_bytes" ? size(number) : millis(number));

/** A measured or summed amount, to as many digits as are worth reading, in the unit of `beside`. */
export function rough(resource, number, beside) {
  const scaled = number / (resource === "memory_bytes" ? 1024 ** power(beside) : 1000);
  return FINE.format(+scaled.toFixed(scaled < 1 ? 2 : scaled < 100 ? 1 : 0));
}

export const share = (resource, part, whole) =>
  `${rough(resource, part, whole)} of ${amount(resource, whole)}`;

export function amounts({ cpu_millis, memory_bytes, gpu_millis }) {
  const counted = (number, noun) => number && `${millis(number)} ${noun}${number === 1000 ? "" : "s"}`;
  const parts = [counted(cpu_millis, "CPU"), memory_bytes && size(memory_bytes), counted(gpu_millis, "GPU")];
  return parts.filter(Boolean).join(", ");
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

export const holder = ({ tenant, user }) => (user ? `${tenant}/${user}` : tenant);

export function nodesOf({ placements }) {
  const names = [...new Set(placements.map((placement) => placement.node))];
  return names.length > 1 ? `${names[0]} +${names.length - 1}` : (names[0] ?? "no node");
}

export const NODE_TONES = { ready: "good", suspect: "warn", lost: "bad", drained: "quiet" };
export const states = (node) => (node.drained ? [node.state, "drained"] : [node.state]);

export const VERDICTS = {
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
  [amounts(request.asked), ...pairs(request.asked.resources), ...pairs(request.pools), request.exclusive && "exclusive"]
    .filter(Boolean)
    .join(", ");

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
  [borrowed && "borrowed", preemptible && "preemptible", booking && `booking ${booking}`, job_id && `job ${job_id}`].filter(Boolean);

/** The name and the unit of a quota's field. That of an entry is as in `pools.matlab`. */
export function quotaField(field) {
  if (field.startsWith("per_user.")) {
    const [name, unit] = quotaField(field.slice("per_user.".length));
    return [`${name} per user`, unit];
  }
  const known = {
    cpu_millis: ["CPUs", millis],
    gpu_millis: ["GPUs", millis],
    memory_bytes: ["memory", size],
    scratch_bytes: ["scratch", size],
    bandwidth_mbps: ["Mbit/s", count],
    max_walltime_ms: ["walltime", duration],
    max_booking_ms: ["longest booking", duration],
    max_priority: ["priority", count],
    default_walltime_ms: ["default walltime", duration],
    cpu_millis_per_gpu: ["CPUs per GPU", millis],
    memory_bytes_per_gpu: ["memory per GPU", size],
  };
  return known[field] ?? [field.replace(/^\w+\./, ""), count];
}

/** The fields that a quota sets. */
export function quotaNotes({ resources = {}, pools = {}, per_user, booked, ...fields }) {
  const note = ([field, value]) => {
    const [name, unit] = quotaField(field);
    return `${words(name)} ${field === "borrow" || field === "weight" ? value : unit(value)}`;
  };
  const set = Object.entries(fields).filter(([, value]) => value != null);
  const scoped = [
    per_user && `each user: ${quotaNotes(per_user).join(", ")}`,
    booked && `booked: ${quotaNotes({ ...booked, allocations: null, bookings: booked.allocations }).join(", ")}`,
  ];
  return [...set.map(note), ...pairs(resources), ...pairs(pools), ...scoped.filter(Boolean)];
}

/** A quota's limits, each beside what is held of it. */
export function limits(quota, { amounts, pools, allocations }) {
  const plain = ["gpu_millis", "cpu_millis", "memory_bytes", "scratch_bytes", "bandwidth_mbps"];
  const named = (kind, held) =>
    Object.entries(quota[kind]).map(([name, most]) => [
      `${kind}.${name}`,
      most,
      Object.hasOwn(held, name) ? held[name] : 0,
    ]);
  return [
    ...plain.map((field) => [field, quota[field], amounts[field]]),
    ...named("resources", amounts.resources),
    ...named("pools", pools),
    ["allocations", quota.allocations, allocations],
  ]
    .filter(([, most]) => most != null)
    .map(([field, most, held]) => {
      const [name, unit] = quotaField(field);
      return { text: `${unit(held)} of ${unit(most)} ${name}`, fraction: held / most };
    });
}
