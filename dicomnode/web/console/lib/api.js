// Calls to the node. A failure becomes an Error whose message is the node's own line.

export const session = {
  caller: null,
  onEnd() {},
  get isAdministrator() {
    return this.caller?.role === "administrator";
  },
};

/** Empty parameters are left out. */
export function url(path, parameters = {}) {
  const given = Object.entries(parameters).filter(([, value]) => (value ?? "") !== "");
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

/** `also` lists statuses of failure that the caller reads for itself. */
export async function request(address, options, also = []) {
  const response = await fetch(address, options).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("the node does not answer");
  });
  if (response.ok || also.includes(response.status)) return response;
  if (response.status === 401 && session.caller) {
    session.caller = null;
    session.onEnd();
  }
  const { detail } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(detail ?? `error ${response.status}`), { status: response.status });
}

const sender = (method) => async (path, body, signal) => {
  const headers = { "Content-Type": "application/json" };
  const options = { method, signal, headers, body: JSON.stringify(body) };
  const response = await request(`api/${path}`, options);
  return response.status === 204 ? null : response.json();
};

export const api = {
  get: (path, parameters, signal) => sender("GET")(url(path, parameters), undefined, signal),
  study: (uid, signal) => api.get(`studies/${encodeURIComponent(uid)}`, {}, signal),
  post: sender("POST"),
  put: sender("PUT"),
  delete: sender("DELETE"),
};

/** Returns a function whose every call aborts the signal that it gave before. */
export function latestOnly(signal) {
  let current;
  return () => {
    current?.abort();
    current = new AbortController();
    return AbortSignal.any([signal, current.signal]);
  };
}

/** Runs `work` after a while, unless the signal has ended by then. */
export function later(ms, signal, work) {
  setTimeout(() => signal.aborted || work(), ms);
}
