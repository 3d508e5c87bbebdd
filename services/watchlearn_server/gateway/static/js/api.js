// The public HTTP API. The token is sent in a header, never in a cookie, which prevents CSRF.

export class ApiError extends Error {
  constructor(status, body) {
    super(body.message ?? `the service returned HTTP ${status}`);
    Object.assign(this, { status, problems: body.problems ?? [] });
  }

  get isUnavailable() {
    return [0, 408, 429].includes(this.status) || this.status >= 500;
  }
}

export const session = { token: null, canWrite: false, onResponse: () => {} };

/** Unlike `crypto.randomUUID`, this also works on a page served over plain HTTP. */
export const generateRandomId = (byteCount) => [...crypto.getRandomValues(new Uint8Array(byteCount))].map((byte) => byte.toString(16).padStart(2, "0")).join("");

/** A tagged template that percent-encodes each value, except for the slashes in agent ids. */
export function url(parts, ...values) {
  const escaped = values.map((value) => String(value).split("/").map(encodeURIComponent).join("/"));
  return String.raw({ raw: parts }, ...escaped);
}

async function request(method, path, body, { timeoutSeconds, bodyFormat = "json", idempotencyKey }) {
  const isJson = body?.constructor === Object;
  const headers = { Authorization: `Bearer ${session.token}` };
  if (isJson) headers["Content-Type"] = "application/json";
  if (idempotencyKey) headers["Idempotency-Key"] = idempotencyKey;
  const options = { method, headers, body: isJson ? JSON.stringify(body) : body };
  let apiError;
  try {
    const response = await fetch(`v1/${path}`, { ...options, signal: AbortSignal.timeout(timeoutSeconds * 1000) });
    if (response.ok) {
      const result = await response[bodyFormat]();
      session.onResponse(null, path);
      return result;
    }
    apiError = new ApiError(response.status, await response.json().catch(() => ({})));
  } catch {
    apiError = new ApiError(0, { message: "the service did not respond" });
  }
  session.onResponse(apiError, path);
  throw apiError;
}

export const get = (path, timeoutSeconds = 20) => request("GET", path, undefined, { timeoutSeconds });
export const getText = (path) => request("GET", path, undefined, { timeoutSeconds: 300, bodyFormat: "text" });
export const post = (path, body, timeoutSeconds = 600) => request("POST", path, body, { timeoutSeconds });
export const patch = (path, body) => request("PATCH", path, body, { timeoutSeconds: 60 });
export const remove = (path) => request("DELETE", path, undefined, { timeoutSeconds: 60, bodyFormat: "text" });

/** Creates a job or a study. After a lost reply, the same request reuses its idempotency key, even across a reload. */
export async function postOnce(path, body) {
  const storageKey = `idempotency key of ${JSON.stringify([path, body])}`;
  const idempotencyKey = sessionStorage.getItem(storageKey) ?? generateRandomId(16);
  sessionStorage.setItem(storageKey, idempotencyKey);
  try {
    const result = await request("POST", path, body, { timeoutSeconds: 600, idempotencyKey });
    sessionStorage.removeItem(storageKey);
    return result;
  } catch (error) {
    if (!error.isUnavailable) sessionStorage.removeItem(storageKey);
    throw error;
  }
}

/** Resolves to null if there is no such resource. */
export async function getIfExists(path) {
  try {
    return await get(path);
  } catch (error) {
    if (error.status === 404) return null;
    throw error;
  }
}

export async function download(path, filename) {
  const href = URL.createObjectURL(await request("GET", path, undefined, { timeoutSeconds: 600, bodyFormat: "blob" }));
  Object.assign(document.createElement("a"), { href, download: filename }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Retries an idempotent `call` while the service is unavailable, until `signal` aborts. */
export async function callWithRetry(call, signal) {
  for (;;) {
    try {
      return await call();
    } catch (error) {
      if (!error.isUnavailable || signal?.aborted) throw error;
      await sleep(1000);
    }
  }
}
