// Calls to the broker. The token lives in this tab's storage and travels only in a header.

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
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export async function send(path, query, options) {
  const headers = { ...options.headers };
  if (token.get()) headers.Authorization = `Bearer ${token.get()}`;
  const response = await fetch(`api/${path}?${new URLSearchParams(query)}`, { ...options, headers });
  if (!response.ok) throw new Refusal(response.status, (await response.text()).trim());
  return response;
}

export async function get(path, query = {}) {
  return (await send(path, query, { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
}

export async function post(path, body) {
  const options = {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  };
  return (await send(path, {}, { ...options, signal: AbortSignal.timeout(PATIENCE_MS) })).json();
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
