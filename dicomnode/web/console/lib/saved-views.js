// Keeps the view of each history entry in sessionStorage, for Reload, Back and Forward.
// The storage is cleared when the tab's user changes.

import { session } from "./api.js";

const STORAGE_KEY = "dicomnode-views";
const MAX_VIEW_COUNT = 100; // a browser keeps about 50 entries

/** @type {(() => unknown) | null} */
let captureView = null;
let entryKey = "";
let isRestorable = false;

/** @returns {[string, unknown][]} */
const readViews = () => JSON.parse(sessionStorage.getItem(STORAGE_KEY) ?? "[]");

/** Saves the view of the history entry that was entered last, and makes the current one that. */
export function enterHistoryEntry() {
  saveView();
  isRestorable = Boolean(history.state?.viewKey);
  entryKey = history.state?.viewKey ?? crypto.getRandomValues(new Uint32Array(2)).join("-");
  if (!isRestorable) history.replaceState({ viewKey: entryKey }, "");
}

function saveView() {
  const view = session.caller && captureView?.();
  if (!view) return;
  const views = [...readViews().filter(([key]) => key !== entryKey), [entryKey, view]];
  sessionStorage.setItem(STORAGE_KEY, JSON.stringify(views.slice(-MAX_VIEW_COUNT)));
}

/**
 * Has `capture` called whenever a history entry is left, until `signal` aborts.
 * @param {() => unknown} capture Returns JSON, or null to keep what was saved earlier.
 * @param {AbortSignal} signal
 */
export function registerView(capture, signal) {
  captureView = capture;
  signal.addEventListener("abort", () => captureView === capture && (captureView = null));
  if (history.state?.viewKey !== entryKey) history.replaceState({ viewKey: entryKey }, "");
}

/**
 * Returns the view that the current history entry was left with, once per visit.
 * @returns {any}
 */
export function takeSavedView() {
  const view = isRestorable ? new Map(readViews()).get(entryKey) : null;
  isRestorable = false;
  return view ?? null;
}

addEventListener("popstate", enterHistoryEntry);
addEventListener("pagehide", saveView);
enterHistoryEntry();
