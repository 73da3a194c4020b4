// The prior of a mark that is drawn and not stored. It follows the hits, since its search is slow.

import { h } from "../lib/dom.js";
import { capital } from "../lib/words.js";

/**
 * @typedef {object} Prior
 * @property {string} date
 * @property {string} measure
 * @property {string} change_text
 * @property {boolean} automatic
 */

const PICTURE_PX = 128;

/** @type {(first: { hits: any[] }, second: { hits: any[] }) => boolean} */
export const hasSameHits = (first, second) => listHitKeys(first) === listHitKeys(second);

/** @param {{ hits: any[] }} answer */
const listHitKeys = ({ hits }) => JSON.stringify(hits.map(({ series, centre }) => [series, centre]));

/**
 * Returns the change since the prior, above both lesions at one scale.
 * @param {{ answer_kos: string, query: { measure: string }, prior: Prior }} answer
 */
export function createPriorComparison({ answer_kos, query, prior }) {
  const size = Math.round(PICTURE_PX * Math.max(devicePixelRatio, 1));
  /** @type {(index: number, title: string, measure: string) => HTMLElement} */
  const createFigure = (index, title, measure) => {
    const src = `api/answers/${answer_kos}/prior/${index}/picture?size=${size}`;
    const image = h("img", { width: PICTURE_PX, height: PICTURE_PX, alt: "", src, draggable: false });
    return h("figure", image, h("figcaption", h("b", title), h("span", measure)));
  };
  return [
    h("p", h("b", capital(prior.change_text)), h("span.quiet", ` since ${prior.date}`)),
    h("div.later-scans", createFigure(0, prior.date, prior.measure), createFigure(1, "This study", query.measure)),
    prior.automatic && h("p.warning", "Automatic match, not reviewed"),
  ];
}
