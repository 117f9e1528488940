// Calls to the broker. The token lives in this tab's storage and travels only in a header.

import { calls, messages } from "./schema.js";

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
    this.reason = details.find(({ debug }) => debug?.reason)?.debug.reason;
  }
}

const capitalized = (word) => word.replace(/(?:^|_)(.)/g, (_, letter) => letter.toUpperCase());

/** `NODE_STATE_READY` is `ready`. Verdicts are spelled as in SageMaker, whose rules they come from. */
function word(value, kind) {
  const words = `${value}`.toLowerCase().split("_").slice(kind.match(/[A-Z]/g).length).join("_");
  return kind === "RuleStatus" ? capitalized(words) : words;
}

const DEFAULTS = { number: 0, text: "", bool: false };

function readValue(value, kind, name) {
  if (kind === "message") return read(value, name);
  return kind === "enum" ? word(value, name) : kind === "number" ? Number(value) : value;
}

/** Protobuf's JSON as `allot --json` has it: the proto's own names, every field, numbers as numbers, and enums as words. */
function read(json, type) {
  const message = {};
  for (const [field, key, count, kind, name] of messages[type]) {
    const value = json[key];
    if (count === "list") message[field] = value ? value.map((it) => readValue(it, kind, name)) : [];
    else if (count === "map")
      message[field] = value ? Object.fromEntries(Object.entries(value).map(([at, it]) => [at, readValue(it, kind, name)])) : {};
    else if (value === undefined) message[field] = count === "one" ? (DEFAULTS[kind] ?? null) : null;
    else message[field] = readValue(value, kind, name);
  }
  return message;
}

async function send(method, request, signal) {
  const headers = { "Content-Type": "application/json" };
  if (token.get()) headers.Authorization = `Bearer ${token.get()}`;
  const response = await fetch(calls[method][0], { method: "POST", headers, body: JSON.stringify(request), signal });
  // What is no JSON comes from a proxy.
  if (!response.ok) throw new Refusal(await response.json().catch(() => ({ message: `HTTP status ${response.status}` })));
  return response;
}

/** The answer as it comes, for passing on to another call. */
export const callRaw = async (method, request = {}) => (await send(method, request, AbortSignal.timeout(PATIENCE_MS))).json();

export const call = async (method, request) => read(await callRaw(method, request), calls[method][1]);

/** The `items` of a listing's pages, until there are `most`. */
export async function list(method, request, items, most = Infinity) {
  let [all, page_token] = [[], ""];
  do {
    const page = await call(method, { ...request, page_token });
    [all, page_token] = [all.concat(page[items]), page.next_page_token];
  } while (page_token && all.length < most);
  return all;
}

/** The answers of a stream. It fails if one takes over `silenceMs`. */
export async function* stream(method, request, connection = new AbortController(), silenceMs = null) {
  // Only waiting counts, since the page may itself be too busy to read.
  const patiently = (promise) => {
    const timer = silenceMs && setTimeout(() => connection.abort(new DOMException("silence", "TimeoutError")), silenceMs);
    return promise.finally(() => clearTimeout(timer));
  };
  try {
    const response = await patiently(send(method, request, connection.signal));
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = "", chunk; !(chunk = await patiently(reader.read())).done; ) {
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

export const explain = (error) =>
  error instanceof Refusal ? error.message : "The broker did not answer; try again.";

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Repeats `work` while the tab is in view. A failure is left to the event stream, which reports the cause. */
export async function poll(periodMs, work) {
  for (;;) {
    if (!document.hidden) await work().catch((error) => console.debug(error));
    await sleep(periodMs);
  }
}
