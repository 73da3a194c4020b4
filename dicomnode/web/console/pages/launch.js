// The page behind a PACS's link: it finds the study, shows its retrieval, and opens it.

import { api, later, latestOnly } from "../lib/api.js";
import { button, fill, h, row, table } from "../lib/dom.js";
import { go, studyPath } from "../lib/route.js";
import { day, patientName, sentence } from "../lib/words.js";

/**
 * The response of `/api/open`.
 * @typedef {object} Launch
 * @property {string} status
 * @property {string} detail
 * @property {string | null} study
 * @property {boolean} is_viewable Whether the node holds a CT or PET of the study.
 * @property {number} stored_count
 * @property {number | null} total_count
 * @property {Record<string, string>[]} candidates
 */

const POLL_INTERVAL_MS = 400;
const CANDIDATE_HEADINGS = ["Patient", "ID", "Born", "Sex", "Date", "Study"];

/** @type {Record<string, string>} */
const HEADINGS = {
  fetching: "Fetching the study from the PACS…",
  indexing: "Indexing the study…",
  "not-found": "No such study",
  ambiguous: "Several studies have this accession number",
  excluded: "This patient is excluded",
  "no-images": "This study holds no CT or PET",
  unreachable: "The PACS does not respond",
  failed: "The study could not be fetched",
};

/** @param {Record<string, string>} attributes */
function createCandidateRow(attributes) {
  const href = `#/open?${new URLSearchParams({ study: attributes.StudyInstanceUID })}`;
  const link = h("a", { href }, patientName(attributes));
  const { PatientID, PatientBirthDate, PatientSex, StudyDate, StudyDescription } = attributes;
  return row(link, PatientID, day(PatientBirthDate), PatientSex, day(StudyDate), StudyDescription);
}

/**
 * @param {AbortSignal} signal Aborted when the user leaves the page.
 * @returns {{ element: HTMLElement, update: (query: Record<string, string>) => void }}
 */
export function createLaunchPage(signal) {
  const element = h("section.message-page");
  const renewSignal = latestOnly(signal);
  const progressBar = h("progress", { ariaLabel: "Objects received" });
  const progressText = h("p", { role: "status" });
  /** @type {Record<string, string>} */
  let query = {};
  let shownStatus = "";

  /**
   * @param {string} heading
   * @param {...unknown} content
   */
  function showPage(heading, ...content) {
    const [kind, value] = query.study ? ["Study UID", query.study] : ["Accession number", query.accession];
    const name = value && h("p.subject", `${kind} `, h("b", value));
    fill(element, h("h1", heading), name, content);
  }

  /** @param {string} studyUid */
  const openStudy = (studyUid) => go(studyPath(studyUid), {}, { replace: true });

  /** @param {Launch} launch */
  function showProgress({ status, stored_count: storedCount, total_count: totalCount }) {
    if (status !== shownStatus) showPage(HEADINGS[status], progressBar, progressText);
    shownStatus = status;
    if (totalCount) Object.assign(progressBar, { max: totalCount, value: storedCount });
    else progressBar.removeAttribute("value");
    const counts = totalCount ? `${storedCount} of ${totalCount}` : storedCount;
    progressText.textContent = counts ? `${counts} objects received` : "Waiting for the PACS";
  }

  /**
   * @param {string} heading
   * @param {string} detail
   * @param {boolean} canRetry
   * @param {Launch} [launch]
   */
  function showFailure(heading, detail, canRetry, launch) {
    const rows = launch?.candidates.map(createCandidateRow) ?? [];
    const heldUid = launch?.is_viewable && launch.study;
    showPage(
      heading,
      h("p", { role: "alert" }, sentence(detail)),
      rows.length > 0 && table("Matching studies", CANDIDATE_HEADINGS, rows),
      h(
        "div.choices",
        canRetry && h("button.primary", { onclick: startLaunch }, "Try again"),
        heldUid && button("Open what the node holds", () => openStudy(heldUid)),
        h("a.button", { href: "#/" }, "Show the studies"),
      ),
    );
  }

  /**
   * @param {() => Promise<Launch>} sendRequest
   * @param {AbortSignal} requestSignal
   */
  async function followLaunch(sendRequest, requestSignal) {
    try {
      const launch = await sendRequest();
      const { status, study } = launch;
      if (status === "ready" && study) return openStudy(study);
      if (!study || !["fetching", "indexing"].includes(status)) {
        const canRetry = !["ambiguous", "excluded", "no-images"].includes(status);
        return showFailure(HEADINGS[status], launch.detail, canRetry, launch);
      }
      showProgress(launch);
      const getProgress = () => api.get("open", { study }, requestSignal);
      later(POLL_INTERVAL_MS, requestSignal, () => followLaunch(getProgress, requestSignal));
    } catch (error) {
      if (requestSignal.aborted) return;
      const { message, status } = /** @type {Error & { status?: number }} */ (error);
      showFailure("The study cannot be opened", message, status !== 400);
    }
  }

  function startLaunch() {
    const requestSignal = renewSignal();
    const { accession, study } = query;
    shownStatus = "";
    showPage("Looking for the study…", h("progress", { ariaLabel: "Searching" }));
    followLaunch(() => api.post("open", { accession, study }, requestSignal), requestSignal);
  }

  return {
    element,
    update(newQuery) {
      query = newQuery;
      startLaunch();
    },
  };
}
