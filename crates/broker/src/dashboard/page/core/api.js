// Calls to the broker. The token lives in this tab's storage and travels only in a header.

import { calls, messages } from "../schema.js";

const TOKEN = "allot-token";
/** Longer than any call takes, so a broker that hangs ties up no connection for good. */
const PATIENCE_MS = 15_000;

export const token = {
  get: () => sessionStorage.getItem(TOKEN),
  set: (text) => sessionStorage.setItem(TOKEN, text),
  forget: () => sessionStorage.removeItem(TOKEN),
};

/** The broker's own answer, as opposed to a failure to reach it. */
export class Refusal extends Error {
  constructor({ code, message, details = [] }) {
    super(message);
    this.code = code;
    this.field = details.find(({ debug }) => debug?.fieldViolations)?.debug.fieldViolations[0].field;
  }
}

const capitalized = (word) => word.replace(/(?:^|_)(.)/g, (_, letter) => letter.toUpperCase());

/** `NODE_STATE_READY` is `ready`. Verdicts are spelled as in SageMaker, whose rules they come from. */
function word(value, kind) {
  const words = `${value}`.toLowerCase().split("_").slice(kind.match(/[A-Z]/g).length).join("_");
  return kind === "RuleStatus" ? capitalized(words) : words;
}

const DEFAULTS = { number: 0, text: "", bool: false, list: Object.freeze([]), map: Object.freeze({}) };
const blanks = {};

/** Messages are copies of it, and so share their layout and their empty lists, which halves a large cluster's memory. */
function blank(type) {
  const empty = ([field, , count, kind]) => [field, DEFAULTS[count === "one" ? kind : count] ?? null];
  return (blanks[type] ??= Object.fromEntries(messages[type].map(empty)));
}

function readValue(value, kind, name) {
  if (kind === "message") return read(value, name);
  return kind === "enum" ? word(value, name) : kind === "number" ? Number(value) : value;
}

/** Protobuf's JSON as `allot --json` has it: the proto's own names, every field, numbers as numbers, and enums as words. */
function read(json, type) {
  const message = { ...blank(type) };
  for (const [field, key, count, kind, name] of messages[type]) {
    const value = json[key];
    if (value === undefined) continue;
    if (count === "list") message[field] = value.map((it) => readValue(it, kind, name));
    else if (count === "map")
      message[field] = Object.fromEntries(Object.entries(value).map(([at, it]) => [at, readValue(it, kind, name)]));
    else message[field] = readValue(value, kind, name);
  }
  return message;
}

async function send(method, request, signal) {
  const headers = { "Content-Type": "application/json" };
  if (token.get()) headers.Authorization = `Bearer ${token.get()}`;
  const response = await fetch(calls[method][0], { method: "POST", headers, body: JSON.stringify(request), signal });
  // What is no JSON comes from a proxy.
  if (!response.ok)
    throw new Refusal(await response.json().catch(() => ({ message: `HTTP status ${response.status}` })));
  return response;
}

/** The answer as it comes, for passing on to another call. */
export async function callRaw(method, request = {}, signal = null) {
  const signals = [AbortSignal.timeout(PATIENCE_MS), signal].filter(Boolean);
  return (await send(method, request, AbortSignal.any(signals))).json();
}

export const call = async (method, request, signal) => read(await callRaw(method, request, signal), calls[method][1]);

/** An enum's word as a request spells it. */
export const constant = (prefix) => (word) => `${prefix}_${word.toUpperCase()}`;

/** JSON has a field of bytes in base64. */
export const bytesOf = (field) => Uint8Array.from(atob(field), (it) => it.charCodeAt(0));

/** Makes a call safe to repeat. */
export const newKey = () => `${crypto.getRandomValues(new BigUint64Array(1))[0] | 1n}`;

/** The `field` of a listing's pages, until `isEnough` says so of those so far. */
export async function list(method, request, field, isEnough, signal) {
  let [items, page_token] = [[], request.page_token ?? ""];
  do {
    const page = await call(method, { ...request, page_token }, signal);
    [items, page_token] = [items.concat(page[field]), page.next_page_token];
  } while (page_token && !isEnough(items));
  return { items, hasMore: page_token !== "", token: page_token };
}

export const atLeast = (count) => (items) => items.length >= count;

/** The answers of a stream. It fails if one takes over `silenceMs`. */
export async function* stream(method, request, connection = new AbortController(), silenceMs = null) {
  // Only waiting counts, since the page may itself be too busy to read.
  const patiently = (promise) => {
    const timer =
      silenceMs && setTimeout(() => connection.abort(new DOMException("silence", "TimeoutError")), silenceMs);
    return promise.finally(() => clearTimeout(timer));
  };
  try {
    const response = await patiently(send(method, request, connection.signal));
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = "", chunk; !(chunk = await patiently(reader.read())).done;) {
      const texts = chunk.value.split("\n");
      texts[0] = rest + texts[0];
      rest = texts.pop();
      for (const line of texts.map((text) => JSON.parse(text))) {
        if (line.error) throw new Refusal(line.error);
        yield read(line, calls[method][1]);
      }
    }
  } finally {
    connection.abort();
  }
}

export const explain = (error) => (error instanceof Refusal ? error.message : "The broker did not answer.");

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** A browser has six connections to a host, which tabs out of view must not use up. */
export async function untilInView() {
  while (document.hidden)
    await new Promise((shown) => document.addEventListener("visibilitychange", shown, { once: true }));
}
