// Follows the browser's session, for the console and for OHIF. Tabs share the cookie, so they tell
// each other of a change through localStorage.

const POLL_INTERVAL_MS = 15_000;
const SIGN_OUT_TIMEOUT_MS = 3_000;
const CHANGE_KEY = "dicomnode-session-change";
const PENDING_SIGN_OUT_KEY = "dicomnode-pending-sign-out";
const SIGN_OUT_KEY_PREFIX = "dicomnode-sign-out ";

/**
 * @typedef {object} User
 * @property {string} name
 * @property {string} role
 * @property {string | null} signOutId Changes at each sign-out, since people may share a token.
 */

const createRandomId = () => crypto.getRandomValues(new Uint32Array(2)).join("-");

/** @param {string} name */
const getSignOutId = (name) => localStorage.getItem(SIGN_OUT_KEY_PREFIX + name);

/** @param {User} user */
export const hasSignedOut = (user) => user.signOutId !== getSignOutId(user.name);

/**
 * @param {User | null | undefined} first
 * @param {User | null | undefined} second
 */
export const isSameUser = (first, second) =>
  first?.name === second?.name && first?.signOutId === second?.signOutId;

/**
 * Return the username of a directory user, or the name of a token.
 * @param {{ name: string }} user
 */
export const formatUserName = ({ name }) => name.replace(/^oidc:(.*)#[0-9a-f]+$/, "$1");

/** Make every other tab ask the node who is signed in. */
export const notifyOtherTabs = () => localStorage.setItem(CHANGE_KEY, createRandomId());

/** @returns {Promise<boolean>} */
export const hasDirectoryLogin = () =>
  fetch("/login/methods")
    .then(async (response) => (await response.json()).oidc === true)
    .catch(() => false);

/** @param {string} nextPath */
export const buildLoginUrl = (nextPath) => `/login?${new URLSearchParams({ next: nextPath })}`;

/**
 * @param {RequestInit} options
 * @param {number} [toleratedStatus]
 */
async function sendSessionRequest(options, toleratedStatus) {
  const response = await fetch("/api/session", options).catch(() => {
    throw new Error("the node does not answer");
  });
  if (response.ok || response.status === toleratedStatus) return response;
  const { detail } = await response.json().catch(() => ({}));
  throw new Error(detail ?? `HTTP status ${response.status}`);
}

/** Send a sign-out that the node has not confirmed. Only the node can revoke the cookie. */
async function sendPendingSignOut() {
  if (!localStorage.getItem(PENDING_SIGN_OUT_KEY)) return;
  await sendSessionRequest({ method: "DELETE" }, 401);
  localStorage.removeItem(PENDING_SIGN_OUT_KEY);
}

export class SessionMonitor {
  /** @type {User | null} */
  user = null;
  #onChange;
  #hasReported = false;
  #isPolling = false;
  #expiryTimeMs = Infinity;
  #timer = 0;
  #startedCheckCount = 0;
  #appliedCheckNumber = 0;

  /** @param {(user: User | null) => void} onChange Called after the first check, too. */
  constructor(onChange) {
    this.#onChange = onChange;
    addEventListener("storage", ({ key }) => {
      this.#endIfOver();
      if (key === CHANGE_KEY) this.checkSession();
    });
    document.addEventListener("visibilitychange", () => document.hidden || this.#poll());
  }

  /** Ask the node who is signed in. Without a response, the user stays until the expiry time. */
  async checkSession() {
    const checkNumber = ++this.#startedCheckCount;
    let user = this.user;
    let expiryTimeMs = this.#expiryTimeMs;
    try {
      await sendPendingSignOut();
      const response = await sendSessionRequest({}, 401);
      const caller = response.ok ? await response.json() : null;
      user = caller && { ...caller, signOutId: getSignOutId(caller.name) };
      const remainingSeconds = Number(response.headers.get("Session-Expires-In") ?? Infinity);
      expiryTimeMs = Date.now() + 1000 * remainingSeconds;
    } catch {
      if (this.#hasReported) return;
    }
    if (checkNumber <= this.#appliedCheckNumber) return;
    this.#appliedCheckNumber = checkNumber;
    this.#expiryTimeMs = expiryTimeMs;
    this.#setUser(user);
  }

  /** @param {string} token */
  async signIn(token) {
    const headers = { "Content-Type": "application/json" };
    await sendPendingSignOut();
    await sendSessionRequest({ method: "POST", headers, body: JSON.stringify({ token }) });
    await this.checkSession();
  }

  /** Lock every tab. If the node does not respond, the next check repeats the request. */
  async signOut() {
    const name = this.user?.name;
    const signal = AbortSignal.timeout(SIGN_OUT_TIMEOUT_MS);
    await sendSessionRequest({ method: "DELETE", signal }, 401).catch(() =>
      localStorage.setItem(PENDING_SIGN_OUT_KEY, "true"),
    );
    if (name) localStorage.setItem(SIGN_OUT_KEY_PREFIX + name, createRandomId());
    this.endSession();
  }

  /** Report that there is no session, and ignore the checks that are still in progress. */
  endSession() {
    this.#appliedCheckNumber = this.#startedCheckCount;
    this.#setUser(null);
  }

  #endIfOver() {
    const { user } = this;
    if (user && (hasSignedOut(user) || Date.now() >= this.#expiryTimeMs)) this.endSession();
  }

  async #poll() {
    this.#endIfOver();
    this.#schedulePoll();
    if (!this.user || this.#isPolling) return; // a hung node would use up the browser's connections
    this.#isPolling = true;
    await this.checkSession();
    this.#isPolling = false;
  }

  #schedulePoll() {
    clearTimeout(this.#timer);
    const delayMs = Math.min(POLL_INTERVAL_MS, this.#expiryTimeMs - Date.now());
    if (this.user) this.#timer = setTimeout(() => this.#poll(), delayMs);
  }

  /** @param {User | null} user */
  #setUser(user) {
    const isChanged = !isSameUser(user, this.user) || user?.role !== this.user?.role;
    const isFirstReport = !this.#hasReported;
    this.user = user;
    this.#hasReported = true;
    this.#schedulePoll();
    if (isChanged) notifyOtherTabs();
    if (isChanged || isFirstReport) this.#onChange(user);
  }
}
