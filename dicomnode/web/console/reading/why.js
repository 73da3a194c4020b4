// Why a hit matched: each part's share of the distance.

import { bar, h } from "../lib/dom.js";
import { capital, joined } from "../lib/words.js";

const MEANINGS = {
  size: "Size",
  hist: "Density, slice by slice",
  har: "Texture",
  ehist: "Density of core, rim and corners",
  d10: "Density of lesion and background",
  d100: "Density of lesion and background",
  "level 0": "Half of the chest",
  "level 1": "Coarse: 4 blocks around the tumour",
  "level 2": "Fine: 16 blocks around the tumour",
  malignancy: "Suspicion",
  calcified: "Calcification",
  judgements: "Likely label",
  ct: "CT",
  pet: "PET",
};

export function whyHeading(answer, hit) {
  const facts = joined(answer.method.toUpperCase(), `distance ${hit.distance.toPrecision(3)}`, hit.closeness_text);
  return h("header", h("h2", hit.close !== false ? "Why it matched" : "Why it is among the nearest"), h("span.quiet", facts));
}

export function shares({ parts, hit_lines }) {
  // Without the Δ, "Suspicion 2%" would be read as a risk.
  const item = ({ name, share }) =>
    h("li", { title: name }, h("span", `Δ ${MEANINGS[name] ?? capital(name)}`), h("b", `${Math.round(100 * share)}%`), bar(share));
  const note = [
    "Where the two differ, as shares of the distance. A short bar is where they agree.",
    hit_lines.length > 0 && " The blue lines on the central slices part the blocks; left and right count as mirror images.",
  ];
  return h("details", { open: hit_lines.length > 0 }, h("summary", "Parts of the distance"), h("p.quiet", note), h("ul.shares", parts.map(item)));
}
