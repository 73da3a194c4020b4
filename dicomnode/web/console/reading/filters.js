// The method and the filters. Their names are those of `/api/similar`.

import { createDateInput } from "../lib/date-input.js";
import { button, field, fill, h, select } from "../lib/dom.js";
import { capital } from "../lib/words.js";

const FILTERS = [
  "label", "words", "sex", "age_min", "age_max", "date_from", "date_to", "size_min", "size_max", "site", "known_outcome", "same_patient", "unconfirmed",
];
const SITES = ["lung", "liver", "kidney", "spleen", "bone", "lymph node", "unknown"];
const SETTINGS = [...FILTERS, "method", "count"];

export const settingsIn = (query) => Object.fromEntries(SETTINGS.map((name) => [name, query[name]]));
export const isFiltered = (query) => FILTERS.some((name) => !["same_patient", "unconfirmed"].includes(name) && query[name]);
export const NO_FILTERS = Object.fromEntries(FILTERS.map((name) => [name, ""]));

/** A label in quotes is the whole label, so that "Small cell" leaves out "Non-small cell". */
export function labelKey(typed = "") {
  const [, whole] = typed.trim().match(/^"(.+)"$/s) ?? [];
  const label = (whole ?? typed).trim();
  return label && { label_match: whole ? "exact" : "contains", label };
}

/** `change` is given the settings that differ. */
export function filters(methods, change) {
  const input = (name, properties) => h("input", { name, ...properties });
  const dateInput = (name, properties) => createDateInput({ name, ...properties });
  const range = (title, [low, high], properties, createInput = input) =>
    h(
      "div.field.range",
      h("span", title),
      createInput(low, { ariaLabel: `${title}, from`, placeholder: "from", ...properties }),
      createInput(high, { ariaLabel: `${title}, to`, placeholder: "to", ...properties }),
    );
  const number = { type: "number", min: 0, step: "any" };
  const sexes = [["", "Any"], ["F", "Female"], ["M", "Male"], ["O", "Other"]];
  const size = range("Size in mm", ["size_min", "size_max"], number);
  const sites = select([], { name: "site" });
  const siteField = field("Site", sites);
  const form = h(
    "form.filters",
    { hidden: true, ariaLabel: "Filters", onchange, onsubmit: (event) => event.preventDefault() },
    field("Label contains", input("label", { type: "search", maxLength: 400, autocomplete: "off" })),
    field("Words in reports", input("words", { type: "search", maxLength: 400, autocomplete: "off" })),
    field("Sex", select(sexes, { name: "sex" })),
    range("Age in years", ["age_min", "age_max"], number),
    size,
    siteField,
    range("Study date", ["date_from", "date_to"], {}, dateInput),
    h("label.check", input("known_outcome", { type: "checkbox", value: "true" }), "Known outcome only"),
    h("label.check", input("same_patient", { type: "checkbox", value: "true" }), "This patient's other studies too"),
    h("label.check", input("unconfirmed", { type: "checkbox", value: "true" }), "Unconfirmed detections too"),
    button("Clear filters", () => change(NO_FILTERS)),
  );
  const method = select([], { ariaLabel: "Method", onchange: () => change({ method: method.value }) });
  const counts = [5, 10, 20, 50].map((each) => [each, `${each} cases`]);
  const count = select(counts, { ariaLabel: "Number of cases", onchange: () => change({ count: count.value }) });
  const opener = button("Filters", toggle, { key: "I", ariaExpanded: false });

  form.addEventListener("datechange", onchange);

  function onchange() {
    if (form.reportValidity()) change({ ...NO_FILTERS, ...Object.fromEntries(new FormData(form)) });
  }

  function toggle() {
    form.hidden = !form.hidden;
    opener.ariaExpanded = !form.hidden;
    if (!form.hidden) form.elements.label.focus();
  }

  /** `answer` is null until there is one. */
  function show(query, { kind, site }, answer) {
    const best = answer && !query.method ? `Default: ${answer.method.toUpperCase()}` : "Default method";
    const applies = (each) => (answer ? answer.methods.includes(each.name) : each.kind === kind && (!each.site || each.site === site));
    const applicable = methods.filter(applies);
    const option = ({ name, summary }) => h("option", { value: name }, `${name.toUpperCase()}: ${summary}`);
    fill(method, h("option", { value: "" }, best), applicable.map(option));
    method.value = query.method?.toLowerCase() ?? "";
    if (method.selectedIndex < 0) method.add(new Option(`${query.method.toUpperCase()}: does not apply`, query.method, false, true));
    count.value = query.count ?? 10;
    size.hidden = siteField.hidden = kind !== "lesion";
    const siteNames = new Set([...SITES, ...(answer?.hits ?? []).map((hit) => hit.site), query.site].filter(Boolean));
    fill(sites, new Option("Any", ""), [...siteNames].map((name) => new Option(capital(name), name)));
    for (const name of FILTERS) {
      const control = form.elements[name];
      if (control.type === "checkbox") control.checked = Boolean(query[name]);
      else if (control !== document.activeElement || !answer) setValue(control, query[name] ?? "");
    }
    const used = FILTERS.filter((name) => query[name]).length;
    fill(opener, "Filters", used > 0 && h("b.badge", used));
  }

  return { element: h("div.settings", h("div.line", method, count, opener), form), show, toggle };
}

/** Setting a date that is being typed would start its typing again. */
function setValue(control, value) {
  if (control.value !== value) control.value = value;
}
