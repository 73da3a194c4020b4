// The keys for similar cases.

import { session } from "../lib/api.js";
import { bind } from "../lib/shortcuts.js";

export function bindKeys(reading, signal) {
  const { panel, comparison, stage } = reading;

  function stepHit(which) {
    const hit = reading.answer?.hits[(comparison.hit?.rank ?? 0) - 1 + (which ? -1 : 1)];
    if (hit) reading.open(hit);
  }

  function nextSubject() {
    const { stored, asked } = reading;
    if (stored.length) reading.ask(stored[(stored.indexOf(asked) + 1) % stored.length]);
  }

  function escape() {
    const { query } = stage;
    if (!query.draft && !query.crosshair) return (comparison.hit || stage.isComparing) && reading.closeHit();
    reading.nextMark();
    query.draft = query.crosshair = null;
    query.redraw();
  }

  const judge = (which) => comparison.hit && panel.cards[comparison.hit.rank - 1]?.judge(!which);
  const label = () => (comparison.hit ? comparison : reading).editLabel();
  bind(signal, "Similar cases", [
    ["J K", "Open the next or previous case", stepHit],
    ["Esc", "Close it, or give up a mark", escape],
    ["A X", "It is alike, or not alike", judge],
    ["R", "Reveal who it is", () => comparison.hit && reading.identities.revealStudy(comparison.hit.study)],
    ["C", "Back to the lesion's centre", reading.recentre],
    ["N", "Ask about the study's next lesion", nextSubject],
    ["T", "Ask about this slice of a PET-CT", reading.askSlice],
    ["I", "Filters", panel.filters.toggle],
    ["S", "Send to PACS", () => panel.sender.click()],
    ...(session.isAdministrator ? [["E", "Edit the label", label]] : []),
  ]);
}
