// What the sections of the administration page share.

import { formDialog } from "../lib/dialog.js";
import { button, h, table } from "../lib/dom.js";
import { patchChildren } from "../lib/patch.js";
import { studyPath } from "../lib/route.js";

/**
 * @param {string} title
 * @param {string[]} headings Of the table's columns.
 * @param {...HTMLElement} actions
 */
export function createSection(title, headings, ...actions) {
  const body = h("div.section-body");
  return {
    /** @type {HTMLElement} */
    element: h("section", { ariaLabel: title }, h("header", h("h2", title), actions), body),
    /**
     * @param {HTMLElement[]} rows
     * @param {string} emptyText
     * @param {HTMLElement | false} [footer]
     */
    showRows(rows, emptyText, footer = false) {
      for (const cell of rows.flatMap((row) => [.../** @type {HTMLTableRowElement} */ (row).cells])) {
        cell.dataset.heading = headings[cell.cellIndex]; // displayed at phone width
      }
      const content = rows.length ? table(title, headings, rows) : h("p.quiet", emptyText);
      patchChildren(body, footer ? [content, footer] : [content]);
    },
  };
}

/**
 * @param {number} shownCount
 * @param {number} totalCount
 * @returns {HTMLElement | false}
 */
export const createOverflowNote = (shownCount, totalCount) =>
  totalCount > shownCount && h("p.quiet", `${shownCount} of ${totalCount.toLocaleString("en")} are listed.`);

/**
 * The UID is text and not a link, so that it can be selected.
 * @param {string} uid Of a study, or of anything in it.
 * @returns {HTMLElement | false}
 */
export const createUidCell = (uid) =>
  Boolean(uid) && h("span.uid", h("code", uid), " ", h("a", { href: `#${studyPath(uid)}` }, "Open"));

/**
 * A button that asks before it acts. The dialog stays open, with the cause, if `action` throws.
 * @param {string} verb
 * @param {string} title
 * @param {string} consequence
 * @param {() => Promise<unknown>} action
 * @returns {HTMLElement}
 */
export const createConfirmingButton = (verb, title, consequence, action) =>
  button(verb, () => formDialog(title, h("p", consequence), verb, action));
