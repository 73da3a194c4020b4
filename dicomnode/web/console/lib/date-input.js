// A date field that reports one change for a typed date. A plain one reports one per digit.

import { h } from "./dom.js";

const TYPING_PAUSE_MS = 800;

/**
 * Dispatches a bubbling "datechange" once the field holds a whole date or none, and typing has
 * paused. Its own "input" and "change" events do not bubble.
 * @param {Record<string, unknown>} properties
 * @returns {HTMLInputElement}
 */
export function createDateInput(properties) {
  /** @type {HTMLInputElement} */
  const input = h("input", { type: "date", min: "1900-01-01", max: "9999-12-31", ...properties });
  let timer = 0;
  let isChanged = false;

  function reportChange() {
    clearTimeout(timer);
    if (!isChanged || !input.validity.valid) return;
    isChanged = false;
    input.dispatchEvent(new Event("datechange", { bubbles: true }));
  }

  input.addEventListener("input", (event) => {
    event.stopPropagation();
    isChanged = true;
    clearTimeout(timer);
    timer = setTimeout(reportChange, TYPING_PAUSE_MS);
  });
  input.addEventListener("change", (event) => event.stopPropagation());
  input.addEventListener("blur", reportChange);
  input.addEventListener("keydown", ({ key }) => key === "Enter" && reportChange());
  return input;
}
