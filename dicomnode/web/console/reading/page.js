// A study's page. It waits until the study can be read, and then hands over to a `Reading`.

import { api, later, latestOnly } from "../lib/api.js";
import { button, fill, h, loading, state } from "../lib/dom.js";
import { go, studyPath } from "../lib/route.js";
import { sentence } from "../lib/words.js";
import { Reading } from "./reading.js";
import { createConflictNotes } from "./study-notes.js";

const INDEXING_MS = 1000;

export function studyPage(uid, signal) {
  const element = h("div.study", loading("Opening the study…"));
  const next = latestOnly(signal);
  let reading = null;
  let query = {};

  async function load() {
    const mine = next();
    try {
      const asked = [api.study(uid, mine), api.get("display", {}, mine), api.get("methods", {}, mine)];
      const [study, palette, methods] = await Promise.all(asked);
      if (study.study !== uid) return go(studyPath(study.study), query, { replace: true });
      if (study.pending) later(INDEXING_MS, mine, load);
      if (reading) return reading.refresh(study);
      if (!study.stacks.length) return fill(element, study.pending ? loading("Indexing the study…") : empty(study));
      reading = new Reading(study, palette, methods, signal);
      fill(element, reading.element);
      reading.stage.query.canvas.focus({ focusVisible: false });
      reading.update(query);
    } catch (error) {
      if (mine.aborted) return;
      if (reading) return reading.study.pending && later(INDEXING_MS, mine, load);
      fill(element, state("The study cannot be opened", sentence(error.message), button("Try again", load)));
    }
  }

  function update(changed) {
    query = changed;
    reading?.update(query);
  }

  addEventListener("stored", load, { signal });
  load();
  return { element, update };
}

const empty = (study) =>
  h(
    "div.empty-study",
    createConflictNotes(study.conflicts),
    state("This study holds no CT or PET that can be shown", ...[...study.problems, ...study.remarks].map(sentence)),
  );
