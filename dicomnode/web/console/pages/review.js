// The review of reports: each mention or specimen that fits several lesions or none.

import { api, latestOnly, url } from "../lib/api.js";
import { button, fill, h, loading, state } from "../lib/dom.js";
import { complain, notify } from "../lib/notices.js";
import { go } from "../lib/route.js";
import { count, day, joined, patientName, sentence } from "../lib/words.js";
import { buildLinkPath, createLinkContent, formatLinkTitle, saveDecision } from "../reports/links.js";
import { ReviewViewer } from "../reports/review-viewer.js";

/**
 * @import { Decision, Link } from "../reports/links.js"
 * @import { ReviewCase, ReviewDetail } from "../reports/review-viewer.js"
 *
 * @typedef {Link & { attributes: Record<string, string> }} QueueItem
 */

const PAGE_SIZE = 50;

/** @param {AbortSignal} signal */
export function createReviewPage(signal) {
  const panel = h("aside.similar.review", { ariaLabel: "Reports to review" });
  const element = h("div.study", loading("Loading the reports…"));
  const createSignal = latestOnly(signal);
  /** @type {ReviewViewer | undefined} */
  let viewer;
  /** @type {ReviewDetail | null} Null while a decision is saved, so that one mark decides one link. */
  let detail = null;
  /** @type {QueueItem[]} */
  let items = [];
  let offset = 0;

  /** @param {Record<string, string>} query */
  async function update(query) {
    const requestSignal = createSignal();
    detail = null;
    offset = Number(query.offset ?? 0);
    try {
      const page = await api.get("review/reports", { offset, limit: PAGE_SIZE }, requestSignal);
      items = page.items;
      const selected = query.key ? { report: Number(query.report), key: query.key } : items[0];
      if (!selected && offset) return go("/review", {}, { replace: true });
      if (!selected) return fill(element, state("No report awaits review"));
      /** @type {ReviewDetail} */
      const loaded = await api.get(buildLinkPath(selected), {}, requestSignal);
      viewer ??= new ReviewViewer(await api.get("display", {}, requestSignal), decide, signal);
      fill(panel, createDetailSection(loaded, requestSignal), createQueue(loaded, page.total));
      fill(element, viewer.element, panel);
      viewer.element.inert = true;
      await viewer.showDetail(loaded, requestSignal).then(enableViewer, hideViewer);
      if (!requestSignal.aborted) detail = loaded;
    } catch (error) {
      const message = sentence(/** @type {Error} */ (error).message);
      const link = h("a", { href: "#/review" }, "Show the first report");
      if (!requestSignal.aborted) fill(element, state("The report cannot be opened", message, link));
    }
  }

  function enableViewer() {
    if (viewer) viewer.element.inert = false;
  }

  /** @param {Error} error */
  function hideViewer(error) {
    if (error.name !== "AbortError") fill(element, h("div", state("No images", sentence(error.message))), panel);
  }

  /** @param {Decision} decision */
  async function decide(decision) {
    const link = detail;
    if (!link) return;
    detail = null;
    try {
      await saveDecision(link, decision);
    } catch (error) {
      detail = link;
      return complain(error);
    }
    const undo = () => saveDecision(link, { action: "unlink" }).then(() => openItem(link), complain);
    notify(decision.action === "link" ? "Linked. " : "Dismissed. ", button("Undo", undo));
    const index = items.findIndex((item) => isSameLink(item, link));
    openItem(items[index + 1]);
  }

  /** @param {Link} [link] */
  function openItem(link) {
    if (!signal.aborted) go("/review", buildQuery(link), { replace: true });
  }

  /** @param {Link} [link] */
  const buildQuery = (link) => ({ offset: offset || "", report: link?.report, key: link?.key });

  /**
   * @param {ReviewDetail} link
   * @param {AbortSignal} requestSignal
   */
  function createDetailSection(link, requestSignal) {
    /** @param {ReviewCase} lesion */
    function createCaseItem(lesion) {
      const status = lesion.confirmed ? "" : "unconfirmed";
      const name = joined(day(lesion.attributes.StudyDate), lesion.site, lesion.measure, status);
      const show = () => viewer?.showDetail(link, requestSignal, lesion).catch(complain);
      const choose = () => decide({ action: "link", case: lesion.id });
      return h("li", button(name, show, { title: "Show it" }), button("Link", choose, { ariaLabel: `Link to ${name}` }));
    }

    const { PatientID, IssuerOfPatientID, PatientBirthDate, PatientSex } = link.attributes;
    const patient = joined(patientName(link.attributes), PatientID, IssuerOfPatientID, day(PatientBirthDate), PatientSex);
    const cases = link.cases.toSorted((a, b) => Number(b.fits) - Number(a.fits));
    return h(
      "section",
      { ariaLabel: "Under review" },
      h("small.quiet", `The report names ${patient}`),
      createLinkContent(link),
      h("details", h("summary", "Whole report"), h("pre", link.report_text)),
      h("p", "Click the lesion in the image", cases.length ? ", or link one of these." : "."),
      h("ul.candidates", { ariaLabel: "Lesions" }, cases.map(createCaseItem)),
      button("Dismiss", () => decide({ action: "dismiss" }), { title: "It describes no lesion in these images" }),
    );
  }

  /**
   * @param {Link} selected
   * @param {number} total
   */
  function createQueue(selected, total) {
    /** @param {QueueItem} item */
    function createItem(item) {
      const properties = { href: `#${url("/review", buildQuery(item))}`, ariaCurrent: isSameLink(item, selected) };
      return h("li", h("a", properties, h("span", patientName(item.attributes)), h("small", formatLinkTitle(item))));
    }

    /** @type {(text: string, start: number) => HTMLElement} */
    const createPageLink = (text, start) => h("a", { href: `#${url("/review", { offset: start })}` }, text);
    const previous = offset > 0 && createPageLink("Newer", Math.max(offset - PAGE_SIZE, 0));
    const next = offset + PAGE_SIZE < total && createPageLink("Older", offset + PAGE_SIZE);
    return [
      h("header", h("h2", `${count(total, "finding")} to review`), previous, next),
      h("ul.results.queue", { ariaLabel: "Review queue" }, items.map(createItem)),
    ];
  }

  return { element, update };
}

/** @type {(first: Link, second: Link) => boolean} */
const isSameLink = (first, second) => first.report === second.report && first.key === second.key;
