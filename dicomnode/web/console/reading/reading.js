// Reading a study. The address holds the question and the open hit, and all else follows it.

import { api, latestOnly, session } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { complain, notify } from "../lib/notices.js";
import { go, studyPath } from "../lib/route.js";
import { registerView, takeSavedView } from "../lib/saved-views.js";
import { sentence } from "../lib/words.js";
import { hasSameHits } from "../tracks/drawn-prior.js";
import { TrackView } from "../tracks/track-view.js";
import { Look } from "../viewer/look.js";
import { Stack } from "../viewer/stack.js";
import { Comparison, isSameCase } from "./comparison.js";
import { labelKey, settingsIn } from "./filters.js";
import { queryHeading } from "./headings.js";
import { Identities } from "./identities.js";
import { bindKeys } from "./keys.js";
import { editLabel } from "./labels.js";
import { growMark, markByKeyboard } from "./marking.js";
import { fetchOutline } from "./measurements.js";
import { fetchOutdatedAnswers } from "./outdated-answers.js";
import { Panel } from "./panel.js";
import { Stage } from "./stage.js";
import { createConflictNotes, createDismissedMarkNotes, createOutdatedNote } from "./study-notes.js";
import { toolbar } from "./toolbar.js";
import { captureView, restoreView } from "./view-state.js";

export class Reading {
  answer = null;
  stacks = [];
  identities = new Identities();
  #query = {};
  #question = null; // as last asked
  #markedAt = null; // when the mark was finished that is now being asked about
  #turnedTo = null; // the case that the viewport was last brought to, or marked at
  #problems = h("div.problems");
  #outdated = h("div.problems");
  #methods;
  #outline = null; // of the answer's query
  #savedView = null; // of this history entry, until its answer and hit are shown

  constructor(study, palette, methods, signal) {
    this.nextSearch = latestOnly(signal);
    this.nextMark = latestOnly(signal);
    this.#methods = methods;
    this.#take(study);
    this.stage = new Stage(new Look(palette), signal, (draft) => this.#mark(draft));
    if (this.stored.length) this.#turnTo(this.stored[0]);
    this.toolbar = toolbar(this.stage, signal);
    this.comparison = new Comparison(this.stage, this, signal);
    this.track = new TrackView(this, signal);
    this.panel = new Panel(methods, this, signal);
    registerView(() => this.#savedView ?? captureView(this), signal);
    markByKeyboard(this.stage.query, (draft) => this.#mark(draft), signal);
    bindKeys(this, signal);
    let showsDetections = false;
    this.stage.look.addEventListener("change", () => {
      if (showsDetections === this.stage.look.showsDetections) return;
      showsDetections = !showsDetections;
      this.#showStudy();
    });
    const images = [this.toolbar.element, this.#problems, this.#outdated, this.stage.element, this.comparison.reports.element, this.comparison.element];
    this.element = [h("div.reading", images), this.panel.element];
    this.#showStudy();
    this.#showOutdatedAnswers();
  }

  /** The stored case that the answer is about, if it is about one. */
  get asked() {
    return this.answer && [...this.stored, ...this.study.detections].find((each) => isSameCase(each, this.answer.query));
  }

  /** The unconfirmed detections that are shown: all on request, and otherwise the query alone. */
  get #detections() {
    return this.study.detections.filter((detection) => this.stage.look.showsDetections || detection === this.asked);
  }

  /** With nothing else asked, the study is: its PET-CT, or else its largest lesion. */
  async update(query) {
    if (query !== this.#query) this.#savedView = takeSavedView();
    this.#query = query;
    const { hit, label, ...rest } = query;
    const hasSubject = rest.to || rest.case || this.stored[0];
    const question = hasSubject && { to: this.study.study, ...rest, identify: false, ...labelKey(label) };
    const key = JSON.stringify([question]);
    if (key !== this.#question) {
      this.#question = key;
      if (this.#savedView) restoreView(this, this.#savedView);
      await this.#search(question);
    }
    if (key === this.#question) this.#showHit();
  }

  /** The study has been indexed further, or its label has changed. */
  refresh(study) {
    const isResolved = study.conflicts.length < this.study.conflicts.length;
    if ((this.study.pending && !study.pending) || isResolved) this.#question = null;
    this.#take(study);
    this.#showStudy();
    this.update(this.#query);
  }

  ask = (found) => (found === this.asked ? this.recentre() : this.#askAbout({ case: found.id }));
  change = (settings) => this.#go({ ...this.#query, ...settings, hit: "" });
  open = (hit) => this.#go({ ...this.#query, hit: hit.study }, { replace: Boolean(this.#query.hit) });
  closeHit = () => this.#go({ ...this.#query, hit: "" });

  askSlice = () => {
    const { stack, index } = this.stage.query;
    if (this.study.petct) this.#askAbout({ to: stack.images[index] });
  };

  recentre = () => {
    if (this.stage.isComparing) this.stage.recentre();
    else if (this.answer) this.stage.goTo(this.stage.query, this.#stackOf(this.answer.query), this.answer.query);
    this.toolbar.refresh();
  };

  async askAgain() {
    this.#question = null;
    this.#showOutdatedAnswers();
    this.refresh(await api.study(this.study.study).catch(() => this.study));
  }

  editLabel() {
    if (session.isAdministrator) editLabel(this.study, this.asked?.box && this.asked, () => this.askAgain());
  }

  redraw() {
    const asked = this.answer && { ...this.answer.query, asked: true, lines: this.comparison.queryLines, outline: this.#outline };
    // A mark of a lesion that is stored would otherwise get two outlines, one upon the other.
    const isUnder = ({ centre }) => asked?.box && centre.every((mm, i) => asked.box[i] <= mm && mm <= asked.box[i + 3]);
    const others = [...this.study.lesions, ...this.#detections].filter((each) => !isUnder(each));
    this.stage.query.outline([...others, asked].filter(Boolean));
    this.toolbar.refresh();
  }

  #take(study) {
    this.study = study;
    this.stored = [study.petct, ...study.lesions].filter(Boolean);
    const known = (stack) => this.stacks.find((old) => old.identity === stack.identity);
    const stacks = study.stacks.map((each) => new Stack(each));
    this.stacks = stacks.map((stack) => known(stack) ?? stack);
  }

  #showStudy() {
    const { study, stage, stacks } = this;
    if (!stacks.includes(stage.query.stack)) stage.query.show(this.#stackOf(stage.query.stack) ?? stacks[0]);
    this.toolbar.list(stacks, study.detections.length);
    fill(stage.queryHeading, queryHeading(study, () => this.editLabel()));
    const notes = [study.pending && "this study is still being indexed", ...study.problems];
    fill(this.#problems, createConflictNotes(study.conflicts), createDismissedMarkNotes(study), notes.map((text) => text && h("p.caution", sentence(text))));
    this.panel.showSubjects(study, [...this.stored, ...this.#detections], this.asked, this.answer);
    this.redraw();
  }

  async #showOutdatedAnswers() {
    if (!session.isAdministrator) return;
    const deliveries = await fetchOutdatedAnswers(this.study.study).catch(() => []);
    fill(this.#outdated, createOutdatedNote(deliveries, () => this.#showOutdatedAnswers()));
  }

  /** Shows a case's central slice, in the window for its site. */
  #turnTo(found) {
    const { stage } = this;
    this.#turnedTo = found;
    stage.look.suit(found);
    stage.goTo(stage.query, this.#stackOf(found), found);
  }

  #stackOf = (found) => found && this.stacks.find((stack) => stack.holds(found));
  #go = (query, how) => go(studyPath(this.study.study), query, how);

  /** A method, or a limit on size, is dropped where it is for the other kind of case. */
  #askAbout(subject) {
    this.nextMark(); // one that is still being grown would overrule this question
    const { kind } = this.#getSubjectType(subject);
    const dropped = {
      ...(this.#getMethod()?.kind !== kind && { method: "" }),
      ...(kind === "petct" && { size_min: "", size_max: "", site: "" }),
    };
    this.#go({ ...subject, ...settingsIn(this.#query), ...dropped });
  }

  #getMethod = () => this.#methods.find(({ name }) => name === this.#query.method?.toLowerCase());

  /** The kind and site of what a query asks about, as far as they are known before its answer. */
  #getSubjectType({ box, case: id, to }) {
    const isImage = this.study.petct && this.stacks.some((stack) => stack.images.includes(to));
    const found = id ? this.stored.find((each) => `${each.id}` === `${id}`) : (!to || to === this.study.study || isImage) && this.stored[0];
    return box || !found ? { kind: "lesion", site: "" } : { kind: found.box ? "lesion" : "petct", site: found.site };
  }

  async #mark(draft) {
    const viewport = this.stage.query;
    const [signal, started] = [this.nextMark(), performance.now()];
    draft.isOpen = false;
    viewport.redraw();
    try {
      const subject = await this.stage.slices.yieldTo(growMark(viewport, draft, signal));
      this.#markedAt = started;
      this.#askAbout(subject);
    } catch (error) {
      if (error.status === 400) notify(sentence(error.message));
      else complain(error);
    }
    this.#markedAt = null;
    if (viewport.draft === draft) viewport.draft = null;
    viewport.redraw();
  }

  async #search(question) {
    const { panel, stage } = this;
    const [signal, markedAt] = [this.nextSearch(), this.#markedAt];
    const started = markedAt ?? performance.now();
    this.track.showTrack(null);
    this.answer = this.#outline = null;
    panel.filters.show(this.#query, this.#getSubjectType(this.#query), null);
    if (!this.#query.hit) this.comparison.close();
    if (!question) this.#savedView = null;
    if (!question) return panel.showInvitation(this.study.remarks), this.#showStudy();
    panel.showWaiting();
    try {
      const answer = await stage.slices.yieldTo(api.get("similar", question, signal));
      if (answer.query.study !== this.study.study) return go(studyPath(answer.query.study), this.#query, { replace: true });
      const { box, site } = answer.query;
      const methodSite = this.#getMethod()?.site;
      if (methodSite && methodSite !== site) {
        if (markedAt) this.#turnedTo = answer.query;
        return this.#go({ ...this.#query, method: "", hit: "" }, { replace: true });
      }
      this.answer = answer;
      this.track.showTrack(this.asked);
      const outline = fetchOutline(`answers/${answer.answer_kos}`, answer.query, signal);
      outline.then((loaded) => this.answer === answer && ((this.#outline = loaded), this.redraw()));
      panel.showAnswer(answer, this.#query, (performance.now() - started) / 1000, outline);
      panel.filters.show(this.#query, { kind: box ? "lesion" : "petct", site }, answer);
      stage.slices.yieldTo(panel.pictures());
      if (answer.can_search_prior) this.#addPrior(answer, question, signal);
      if (markedAt || this.#savedView) this.#turnedTo = answer.query;
      if (!this.#turnedTo || !isSameCase(this.#turnedTo, answer.query)) this.#turnTo(answer.query);
    } catch (error) {
      if (signal.aborted) return;
      this.#savedView = null;
      panel.showFailure(error, error.status !== 400 && (() => this.askAgain()), this.#query);
      this.comparison.close();
    }
    this.#showStudy();
  }

  /** The answer with the prior takes the place of the one without, so that it is the one sent. */
  async #addPrior(answer, question, signal) {
    const found = await this.track.searchPrior(question, signal);
    if (!found?.prior || this.answer !== answer) return;
    if (!hasSameHits(answer, found)) return this.askAgain();
    Object.assign(answer, { prior: found.prior, answer_kos: found.answer_kos });
    this.panel.showPrior(fetchOutline(`answers/${answer.answer_kos}`, answer.query, signal));
  }

  #showHit() {
    if (!this.answer) return;
    const hit = this.answer.hits.find((each) => each.study === this.#query.hit) ?? null;
    this.panel.markOpen(hit);
    if (hit) this.track.showScan("", () => {});
    if (hit && hit !== this.comparison.hit) {
      return this.comparison.open(this.answer, this.#stackOf(this.answer.query), hit, () => this.#restoreSavedView());
    }
    if (hit !== this.comparison.hit) this.comparison.close();
    this.track.showScan(hit ? "" : this.#query.hit, () => this.#restoreSavedView());
  }

  #restoreSavedView() {
    if (this.#savedView) restoreView(this, this.#savedView);
    this.#savedView = null;
  }
}
