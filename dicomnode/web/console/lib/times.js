// Times, in the browser's time zone.

import { h } from "./dom.js";

/** @param {number} value */
const padTwoDigits = (value) => String(value).padStart(2, "0");

/** @param {Date} date */
const formatDate = (date) => [date.getFullYear(), date.getMonth() + 1, date.getDate()].map(padTwoDigits).join("-");

/**
 * Returns "14:03:27", preceded by the date unless that is today.
 * @param {string | number} time ISO 8601, or milliseconds since 1970.
 */
export function formatTime(time) {
  const date = new Date(time);
  const clock = [date.getHours(), date.getMinutes(), date.getSeconds()].map(padTwoDigits).join(":");
  return formatDate(date) === formatDate(new Date()) ? clock : `${formatDate(date)} ${clock}`;
}

/**
 * @param {string | number} time
 * @returns {HTMLTimeElement}
 */
export function createTimeElement(time) {
  const date = new Date(time);
  return h("time", { dateTime: date.toISOString(), title: date.toString() }, formatTime(time));
}
