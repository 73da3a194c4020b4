// The list of hits, and what a reader says of each.

import { api } from "../lib/api.js";
import { button, fill, h } from "../lib/dom.js";
import { complain } from "../lib/notices.js";
import { capital, day, joined, patientName, sexAndAge } from "../lib/words.js";
import { createLaterScans } from "../tracks/later-scans.js";
import { formatSizeAndSite } from "./measurements.js";
import { createResultLines } from "./outcomes.js";

/** An outlined case, drawn by the node at the size that the CSS variable gives. */
export function picture(path, variable, alt) {
  const cssPx = parseInt(getComputedStyle(document.documentElement).getPropertyValue(variable));
  const src = `api/${path}/picture?size=${Math.min(Math.round(cssPx * devicePixelRatio), 1024)}`;
  return h("img", { loading: "lazy", width: cssPx, height: cssPx, alt, src, draggable: false });
}

export const hitPath = (answer, hit) => `answers/${answer.answer_kos}/hits/${hit.rank}`;

/** Returns `{ element, opener, judge(alike), showIdentity() }`. */
export function hitCard(answer, hit, identities, open) {
  const facts = h("span.facts");
  const laterScans = h("div");
  const revealButton = identities.createRevealButton(hit);

  function showIdentity() {
    const attributes = identities.getStudy(hit.study)?.attributes;
    const details = attributes && joined(attributes.PatientID, day(attributes.StudyDate));
    fill(
      facts,
      createResultLines(hit, identities.getLabel(hit)),
      h("span", formatSizeAndSite(hit), hit.same_patient && h("b.warning", " · Same patient")),
      h(hit.close ? "span.closeness" : "span.warning", capital(hit.closeness_text)),
      hit.source_text && h("span.quiet", capital(joined(hit.measurements?.density, hit.source_text, hit.labeller))),
      h("span.quiet", joined(`Case ${hit.case_code}`, sexAndAge(hit))),
      attributes && h("span.identity", h("b", patientName(attributes)), h("span", details)),
    );
    fill(laterScans, createLaterScans(hitPath(answer, hit), hit, attributes?.StudyDate));
    if (attributes && revealButton === document.activeElement) opener.focus();
    revealButton.hidden = Boolean(attributes);
  }

  const image = picture(hitPath(answer, hit), "--hit-px", "");
  const opener = button([image, h("b.rank", hit.rank), facts], open, { className: "opener" });
  const verdicts = [
    button("Alike", () => judge(true), { className: "alike", key: "A" }),
    button("Not alike", () => judge(false), { className: "unlike", key: "X" }),
  ];
  const showVerdict = () => verdicts.forEach((each, i) => (each.ariaPressed = hit.alike === !i));

  /** Saying the same again takes it back. */
  async function judge(alike) {
    try {
      const body = { alike: hit.alike === alike ? null : alike };
      hit.alike = (await api.put(`${hitPath(answer, hit)}/feedback`, body)).alike;
      showVerdict();
    } catch (error) {
      complain(error);
    }
  }

  showVerdict();
  showIdentity();
  const group = h("div.verdicts", { role: "group", ariaLabel: `Is case ${hit.rank} alike?` }, verdicts);
  return { element: h("li.hit", h("div.hit-body", opener, revealButton, group), laterScans), opener, judge, showIdentity };
}
