// Labels: how one is shown, counted and edited. Whose word it is, and of what, is always said.

import { api, url } from "../lib/api.js";
import { formDialog } from "../lib/dialog.js";
import { button, field, h, select } from "../lib/dom.js";
import { complain } from "../lib/notices.js";
import { capital, patientName, provenance } from "../lib/words.js";
import { fetchOutdatedAnswers, offerReplacement } from "./outdated-answers.js";

export function labelText(label) {
  if (!label) return h("span.label", h("strong.quiet", "No label"));
  const source = h(`small.${label.source}`, capital(provenance(label)));
  return h("span.label", h("strong", { title: label.text }, label.text), source);
}

/** A hit's label; or its outcome from pathology or follow-up, if the label adds nothing to that. */
function createTallyText({ label, outcome }) {
  const isDerived = ["pathology", "follow-up"].includes(outcome?.basis);
  if (!isDerived || (label && label.text.toLowerCase() !== outcome.term.toLowerCase())) return labelText(label);
  return h("span.label", h("strong", { title: outcome.term }, capital(outcome.term)), h("small.outcome", `By ${outcome.basis}`));
}

/** How many of the hits bear each label, and are close. A click on one gives its text to `choose`. */
export function tally(hits, choose) {
  const key = (hit) => createTallyText(hit).textContent.toLowerCase();
  const close = (group) => group.filter((hit) => hit.close).length;
  const groups = [...Map.groupBy(hits, key).values()];
  groups.sort((a, b) => close(b) - close(a) || b.length - a.length);
  const item = (group) => {
    const [{ label }] = group;
    const near = h(close(group) ? "small.closeness" : "small.quiet", `${close(group)} close`);
    const content = [h("b", group.length), createTallyText(group[0]), near];
    const isFilterable = label && !group.some((hit) => hit.label_redacted);
    const title = isFilterable ? "Show only this label" : "";
    return h("li", button(content, () => choose(label.text), { disabled: !isFilterable, title }));
  };
  return h("ul.tally", { ariaLabel: "Labels among the hits" }, groups.map(item));
}

/** `study` is the study's detail. Without a stored `lesion`, only the study can be labelled. */
export function editLabel(study, lesion, saved) {
  const own = lesion?.label?.source === "diagnosis" && lesion.label.scope === "lesion";
  const current = { lesion: own ? lesion.label.text : "", study: study.diagnosis ?? "" };
  const scopes = [lesion && ["lesion", `This lesion, ${lesion.measure}`], ["study", "The whole study"]];
  const scope = select(scopes.filter(Boolean), { onchange: showScope });
  if (!own && study.diagnosis) scope.value = "study";
  const initial = study.isRedacted ? { lesion: "", study: "" } : current; // a redacted text must not be saved
  const text = h("input", { value: initial[scope.value], maxLength: 500, autofocus: true });
  const isIdentified = study.identified !== false;
  const effect = h("p.warning");
  let isEdited = false;
  const isChanged = () => (study.isRedacted ? isEdited : text.value !== current[scope.value]);
  text.oninput = () => ((isEdited = true), showScope());

  function showScope() {
    if (!isEdited && initial[scope.value]) text.value = initial[scope.value];
    const old = current[scope.value];
    const effects = [
      study.isRedacted && "Part of the present label is hidden. Reveal the case to see and edit it.",
      old && isChanged() && `This ${text.value.trim() ? "replaces" : "removes"} "${old}".`,
      scope.value === "study" && current.lesion && `This lesion keeps its own diagnosis, "${current.lesion}".`,
    ].filter(Boolean);
    Object.assign(effect, { hidden: !effects.length, textContent: effects.join(" ") });
  }

  showScope();
  const content = [
    field("Confirmed diagnosis", text),
    field("Of", scope),
    effect,
    h(
      "p.quiet",
      "It is shown in place of the reader's finding, also on cards in other patients' studies, " +
        "so name no one in it. Leave it empty to take it away.",
    ),
  ];
  const name = isIdentified ? patientName(study.attributes) : `case ${study.case_code}`;
  formDialog(`Label: ${name}`, content, "Save", async () => {
    const place = scope.value === "lesion" ? { series: lesion.series, box: lesion.box } : {};
    if (isChanged()) await api.put(url("label", { identify: false }), { study: study.study, ...place, text: text.value });
    saved();
    if (!isChanged()) return;
    fetchOutdatedAnswers(study.study).then((deliveries) => deliveries.length && offerReplacement(deliveries, saved), complain);
  });
}
