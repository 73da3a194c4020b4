// Finds lesions by the words of their reports. No patient is identified until a case is opened.

import { api, later, latestOnly, url } from "../lib/api.js";
import { button, field, fill, h, state } from "../lib/dom.js";
import { studyPath } from "../lib/route.js";
import { capital, joined, sentence } from "../lib/words.js";

/**
 * @typedef {object} FoundCase
 * @property {number} id
 * @property {string} study
 * @property {string} case_code
 * @property {string} site_text
 * @property {string} measure
 * @property {string} source_text
 * @property {{ term: string } | null} outcome
 * @property {string} outcome_basis
 * @property {string[]} sentences
 */

const PAGE_SIZE = 20;
const MAX_COUNT = 200;
const TYPING_DELAY_MS = 300;
const EXAMPLE = "spiculated adenocarcinoma upper lobe";

const search = { words: "", count: PAGE_SIZE }; // in memory, to keep the words out of the history

/** @param {AbortSignal} signal */
export function createCasesPage(signal) {
  const createSignal = latestOnly(signal);
  const results = h("div.found-cases");
  const input = h("input", { type: "search", value: search.words, maxLength: 500, placeholder: EXAMPLE, autocomplete: "off" });
  const form = h("form.finder", { role: "search" }, field("Words in the reports", input));

  async function loadCases() {
    const requestSignal = createSignal();
    if (!search.words.trim()) {
      fill(results, state("Find cases by their reports", "A lesion is listed if its reports have all the words."));
      return;
    }
    try {
      /** @type {{ cases: FoundCase[], more: boolean }} */
      const { cases, more } = await api.get("cases", search, requestSignal);
      const moreButton = button("Show more", () => ((search.count += PAGE_SIZE), loadCases()));
      fill(
        results,
        cases.length ? h("ul", { ariaLabel: "Cases" }, cases.map(createCaseItem)) : state("No case matches", "Try fewer words."),
        more && h("p.more", search.count < MAX_COUNT ? moreButton : "There are more. Add a word."),
      );
    } catch (error) {
      if (!requestSignal.aborted) fill(results, state("No list of cases", sentence(/** @type {Error} */ (error).message)));
    }
  }

  form.addEventListener("input", () => {
    Object.assign(search, { words: input.value, count: PAGE_SIZE });
    later(TYPING_DELAY_MS, createSignal(), loadCases);
  });
  form.addEventListener("submit", (/** @type {Event} */ event) => (event.preventDefault(), loadCases()));
  loadCases();
  return { element: h("div.studies", form, results), focus: () => input.focus() };
}

/** @param {FoundCase} found */
function createCaseItem(found) {
  const href = `#${url(studyPath(found.study), { case: found.id })}`;
  return h(
    "li",
    h("a", { href }, found.outcome?.term ?? "Outcome unknown"),
    h("span.quiet", joined(found.outcome_basis, capital(found.site_text), found.measure, found.source_text, `Case ${found.case_code}`)),
    found.sentences.map((text) => h("blockquote", text)),
  );
}
