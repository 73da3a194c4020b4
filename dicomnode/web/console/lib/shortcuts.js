// Keys. The list that "?" shows is made from the bindings, so it cannot go out of date.

import { dialog } from "./dialog.js";
import { button, h } from "./dom.js";

const groups = new Set();
const NAMES = { ArrowUp: "↑", ArrowDown: "↓", ArrowLeft: "←", ArrowRight: "→", " ": "Space" };
const ALIASES = { Escape: "Esc", "=": "+" };

/**
 * A binding is `[keys, description, action]`. Spaces part the keys, and the action is told which
 * of them it was, counting from 0. One without an action describes the mouse.
 */
export function bind(signal, title, bindings) {
  const group = { title, bindings };
  groups.add(group);
  signal.addEventListener("abort", () => groups.delete(group));
}

export function showShortcuts() {
  const entry = ([keys, description, action]) => [
    h("dt", action ? caps(keys) : keys),
    h("dd", description),
  ];
  const sections = [...groups].map(({ title, bindings }) =>
    h("section", h("h3", title), h("dl", bindings.map(entry))),
  );
  const close = button("Close", () => element.close());
  const element = dialog("Shortcuts", h("div.shortcuts", sections), h("div.actions", close));
}

/** "Shift+← Shift+→" is shown with one Shift. */
function caps(keys) {
  const parts = keys.split(" ").flatMap((key) => key.split(/(?<=^Shift)\+/));
  return [...new Set(parts)].map((key) => h("kbd", key));
}

function nameOf({ key, shiftKey }) {
  const name = NAMES[key] ?? ALIASES[key] ?? (key.length === 1 ? key.toUpperCase() : key);
  return shiftKey && key.startsWith("Arrow") ? `Shift+${name}` : name;
}

/** A control keeps the keys that it has a use for. */
function isTaken({ target }, name) {
  if (target.matches("input:not([type=checkbox], [type=range])")) return true;
  return target.matches("a, button, summary, input, select") && ["Enter", "Space"].includes(name);
}

addEventListener("keydown", (event) => {
  const isAltGraph = event.getModifierState?.("AltGraph");
  if (!event.key || (!isAltGraph && (event.ctrlKey || event.metaKey || event.altKey))) return;
  const name = nameOf(event);
  if (event.defaultPrevented || document.querySelector("dialog[open]")) return;
  if (isTaken(event, name)) return name === "Esc" && event.target.blur();
  for (const [keys, , action] of [...groups].flatMap((group) => group.bindings)) {
    const which = keys.split(" ").indexOf(name);
    if (action && which >= 0) {
      event.preventDefault();
      return action(which);
    }
  }
});
