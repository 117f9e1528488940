// Quotas, in words.

import { count, duration, millis, pairs, size, words } from "./format.js";

/** The name and the unit of a quota's field. That of an entry is as in `pools.matlab`. */
export function quotaField(field) {
  if (field.startsWith("per_user.")) {
    const [name, unit] = quotaField(field.slice("per_user.".length));
    return [`${name} per user`, unit];
  }
  if (field.startsWith("booked.")) {
    const [name, unit] = quotaField(field.slice("booked.".length));
    return [field === "booked.allocations" ? "bookings" : `${name} booked`, unit];
  }
  const known = {
    cpu_millis: ["CPUs", millis],
    gpu_millis: ["GPUs", millis],
    memory_bytes: ["memory", size],
    scratch_bytes: ["scratch", size],
    bandwidth_mbps: ["Mbit/s", count],
    max_walltime_ms: ["longest walltime", duration],
    max_booking_ms: ["longest booking", duration],
    max_priority: ["highest priority", count],
    waiting: ["waiting requests", count],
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
    return field === "borrow" ? `may ${value ? "" : "not "}borrow` : `${words(name)} ${unit(value)}`;
  };
  const set = Object.entries(fields).filter(([, value]) => value != null);
  const scoped = [
    per_user && `each user: ${quotaNotes(per_user).join(", ")}`,
    booked && `booked: ${quotaNotes({ ...booked, allocations: null, bookings: booked.allocations }).join(", ")}`,
  ];
  return [...set.map(note), ...pairs(resources), ...pairs(pools), ...scoped.filter(Boolean)];
}
