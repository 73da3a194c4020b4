// Records whose data a tab holds, so that the next user gets none of it: not from the page's
// memory, sessionStorage or the Back button.

import { hasSignedOut, isSameUser } from "./session-monitor.js";

/** @import { User } from "./session-monitor.js" */

/**
 * @typedef {object} TabRecord
 * @property {User} [owner]
 * @property {string[]} staleEntryKeys History entries of earlier sessions.
 * @property {{ user: User, url: string, homeUrl: string }} [resume] Where a session expired.
 */

const STORAGE_KEY = "dicomnode-tab";
const MAX_STALE_ENTRY_COUNT = 500; // a browser keeps about 50 entries

const [navigationTiming] = /** @type {PerformanceNavigationTiming[]} */ (
  performance.getEntriesByType("navigation")
);
// Until it is claimed, a page that a link has opened holds nothing of the tab's previous owner.
let isNewPage = navigationTiming?.type === "navigate";
let isLeaving = false;

/** @returns {TabRecord} */
const readRecord = () => JSON.parse(sessionStorage.getItem(STORAGE_KEY) ?? '{"staleEntryKeys":[]}');

/** @param {TabRecord} record */
function replaceStorage(record) {
  sessionStorage.clear();
  sessionStorage.setItem(STORAGE_KEY, JSON.stringify(record));
}

const getEntryKey = () => window.navigation?.currentEntry?.key ?? "";

/** @param {string[]} keys */
const omitCurrentKey = (keys) => keys.filter((key) => key !== getEntryKey());

/** Return the keys of all history entries but the current one, which the caller replaces. */
function listStaleEntryKeys() {
  const keys = window.navigation?.entries().map((entry) => entry.key) ?? [];
  const staleKeys = new Set([...readRecord().staleEntryKeys, ...keys]);
  return omitCurrentKey([...staleKeys]).slice(-MAX_STALE_ENTRY_COUNT);
}

export const isHistoryEntryStale = () => readRecord().staleEntryKeys.includes(getEntryKey());

/**
 * If the current history entry is of an earlier session, make it point to `homeUrl`.
 * @param {string} homeUrl
 */
export function resetStaleEntry(homeUrl) {
  if (!isHistoryEntryStale()) return;
  history.replaceState(null, "", homeUrl);
  const record = readRecord();
  record.staleEntryKeys = omitCurrentKey(record.staleEntryKeys);
  sessionStorage.setItem(STORAGE_KEY, JSON.stringify(record));
}

export function hasSessionExpired() {
  const { resume } = readRecord();
  return Boolean(resume && !hasSignedOut(resume.user));
}

/**
 * Discard the page, whatever it has not saved, and load `homePath` in its place.
 * @param {string} homePath
 */
export function discardPage(homePath) {
  if (isLeaving) return;
  isLeaving = true;
  const { owner } = readRecord();
  const homeUrl = new URL(homePath, location.href).href;
  const canResume = owner && !hasSignedOut(owner) && !isHistoryEntryStale();
  const resume = canResume ? { user: owner, url: location.href, homeUrl } : undefined;
  replaceStorage({ staleEntryKeys: listStaleEntryKeys(), resume });
  addEventListener("beforeunload", (event) => event.stopImmediatePropagation(), { capture: true });
  document.body.replaceChildren();
  location.replace(homeUrl);
}

/**
 * Hand the tab to `user`, or to nobody. A user whose session expired returns to the same address.
 * @param {User | null} user
 * @param {string} homePath
 * @returns {boolean} False if the page is being replaced, and must show nothing more.
 */
export function assignTab(user, homePath) {
  const { owner } = readRecord();
  if (isLeaving || (owner && !isSameUser(owner, user) && !isNewPage)) {
    discardPage(homePath);
    return false;
  }
  if (owner && !isSameUser(owner, user)) {
    replaceStorage({ staleEntryKeys: listStaleEntryKeys() });
  }
  if (!user) return true;
  isNewPage = false;
  if (isSameUser(owner, user)) return true;
  const { staleEntryKeys, resume } = readRecord();
  replaceStorage({ owner: user, staleEntryKeys });
  if (resume && isSameUser(resume.user, user) && location.href === resume.homeUrl) {
    if (new URL(resume.url).pathname !== location.pathname) {
      location.replace(resume.url);
      return false;
    }
    history.replaceState(null, "", resume.url);
  }
  return true;
}
