// The list of studies, and the field that finds one.

import { api, later, latestOnly, session } from "../lib/api.js";
import { createDateInput } from "../lib/date-input.js";
import { button, field, fill, h, loading, row, state, table } from "../lib/dom.js";
import { go, studyPath } from "../lib/route.js";
import { registerView, takeSavedView } from "../lib/saved-views.js";
import { bind } from "../lib/shortcuts.js";
import { count, day, joined, patientName, sentence, sexAndAge } from "../lib/words.js";
import { labelText } from "../reading/labels.js";

const PAGE = 50;
const MOST = 1000;
const MOST_LABELS = 2; // in one row
const TYPING_MS = 150;
const INDEXING_MS = 2000;
const HEADINGS = ["Patient", "ID", "Sex, age", "Date", "Accession", "Study", "Indexed", "Labels", "Case code"];

const sought = { q: "", date_from: "", date_to: "" }; // in memory, to keep names out of the history

export function studiesPage(signal) {
  const next = latestOnly(signal);
  const list = h("div.list", loading("Loading the studies…"));
  const saved = takeSavedView();
  Object.assign(sought, saved?.sought);
  let limit = saved?.limit ?? PAGE;
  let shown = "";
  let savedScrollTop = saved?.scrollTop;
  registerView(() => ({ sought, limit, scrollTop: savedScrollTop ?? list.scrollTop }), signal);

  const input = (name, properties) => h("input", { name, value: sought[name], ...properties });
  const text = input("q", {
    type: "search",
    maxLength: 500,
    placeholder: "Name, patient ID, accession number, case code, date or diagnosis",
    autocomplete: "off",
    spellcheck: false,
    onkeydown(event) {
      if (event.key !== "ArrowDown") return;
      event.preventDefault();
      step(1);
    },
  });
  const form = h(
    "form.finder",
    { role: "search", oninput, onsubmit },
    field("Find a study", text),
    field("From", createDateInput({ name: "date_from", value: sought.date_from })),
    field("To", createDateInput({ name: "date_to", value: sought.date_to })),
    h("button", { hidden: true }, "Open the first study"),
  );

  form.addEventListener("datechange", oninput);

  function oninput({ target }) {
    sought[target.name] = target.value;
    limit = PAGE;
    later(TYPING_MS, next(), load);
  }

  async function onsubmit(event) {
    event.preventDefault();
    await load();
    const links = list.querySelectorAll("a");
    if (document.activeElement.type === "date") return;
    if (links.length === 1) links[0].click();
    else step(1);
  }

  async function load() {
    const current = next();
    try {
      const page = await api.get("studies", { ...sought, limit }, current);
      if (JSON.stringify([page, sought]) !== shown) show(page);
      shown = JSON.stringify([page, sought]);
      if (savedScrollTop) list.scrollTop = savedScrollTop;
      savedScrollTop = null;
      if (page.studies.some((study) => study.pending)) later(INDEXING_MS, current, load);
    } catch (error) {
      if (current.aborted) return;
      shown = "";
      fill(list, state("No list of studies", sentence(error.message), error.status !== 400 && button("Try again", load)));
    }
  }

  function show({ studies, more }) {
    const focused = list.contains(document.activeElement) && document.activeElement.href;
    const showMore = button("Show more", () => ((limit += PAGE), load()));
    fill(
      list,
      studies.length ? table("Studies", HEADINGS, studies.map(studyRow)) : nothing(),
      more && h("p.more", limit < MOST ? showMore : "There are more. Narrow the search."),
    );
    [...list.querySelectorAll("a")].find((link) => link.href === focused)?.focus();
  }

  function step(by) {
    const stops = [text, ...list.querySelectorAll("a")];
    stops[Math.max(stops.indexOf(document.activeElement), 0) + by]?.focus();
  }

  bind(signal, "Studies", [
    ["↑ ↓", "Previous or next study", (which) => step(which ? 1 : -1)],
    ["Enter", "Open the study", () => step(1)],
  ]);
  addEventListener("stored", load, { signal });
  load();
  return { element: h("div.studies", form, list), focus: () => (text.focus(), text.select()) };
}

function studyRow(study) {
  const { attributes } = study;
  const path = studyPath(study.study);
  const modalities = attributes.ModalitiesInStudy?.split("\\") ?? [];
  const holds = joined(
    study.lesion_count && count(study.lesion_count, "lesion"),
    study.has_petct && "PET-CT",
  );
  const element = row(
    h("a", { href: `#${path}` }, patientName(attributes)),
    attributes.PatientID,
    sexAndAge(study),
    day(attributes.StudyDate),
    attributes.AccessionNumber,
    [attributes.StudyDescription, h("span.quiet", modalities.join(" "))],
    study.pending ? h("span.warning", "Indexing…") : holds || h("span.quiet", modalities.includes("CT") ? "No mark" : "No CT"),
    study.labels.slice(0, MOST_LABELS).map(labelText).concat(study.labels.length > MOST_LABELS && "…"),
    h("code", study.case_code),
  );
  for (const cell of element.cells) cell.onpointerenter = () => (cell.title = cell.innerText); // if cut short
  element.onclick = (event) => event.target.closest("a") || String(getSelection()) || go(path);
  return element;
}

function nothing() {
  if (Object.values(sought).some(Boolean)) {
    return state("No study matches", "Try part of the name or diagnosis, or the start of the ID or accession number.");
  }
  const drop = session.isAdministrator ? ", or drop DICOM files, a folder or a ZIP file on this page" : "";
  return state("No studies yet", `Send some from your PACS${drop}.`);
}
