// The address says what is shown, as `#/path?query`. It never holds a patient's name or ID.

import { url } from "./api.js";
import { enterHistoryEntry } from "./saved-views.js";

let listener;

export function currentRoute() {
  const [path, query] = location.hash.slice(1).split(/\?(.*)/);
  return { path: path || "/", query: Object.fromEntries(new URLSearchParams(query)) };
}

export const studyPath = (uid) => `/study/${encodeURIComponent(uid)}`;

export function go(path, query = {}, { replace = false } = {}) {
  const hash = `#${url(path, query)}`;
  history[replace || hash === location.hash ? "replaceState" : "pushState"](null, "", hash);
  enterHistoryEntry();
  listener();
}

export function onRoute(follow) {
  listener = follow;
  addEventListener("popstate", follow);
}
