// Updates the DOM in place, so that a selection, the focus and scroll positions survive a refresh.

/** @param {Node} node */
const getKey = (node) => `${node.nodeName} ${node instanceof HTMLElement ? node.dataset.key : ""}`;

/**
 * Gives an element the key by which `patchChildren` recognises it after its siblings change.
 * @param {HTMLElement} element
 * @param {string | number} key
 */
export function setKey(element, key) {
  element.dataset.key = String(key);
  return element;
}

/**
 * Makes the children of `parent` equal to `children`. Of event handlers, `onclick` is copied.
 * @param {Element} parent
 * @param {Node[]} children
 */
export function patchChildren(parent, children) {
  const existingByKey = Map.groupBy(parent.childNodes, getKey);
  const patched = children.map((child) => {
    const existing = existingByKey.get(getKey(child))?.shift();
    if (existing instanceof Text && child instanceof Text) patchText(existing, child.data);
    if (existing instanceof HTMLElement && child instanceof HTMLElement) patchElement(existing, child);
    return existing ?? child;
  });
  for (const unmatched of [...existingByKey.values()].flat()) unmatched.remove();
  patched.forEach((child, index) => {
    if (parent.childNodes[index] !== child) parent.insertBefore(child, parent.childNodes[index] ?? null);
  });
}

/**
 * @param {HTMLElement} target
 * @param {HTMLElement} source
 */
function patchElement(target, source) {
  for (const name of new Set([...target.getAttributeNames(), ...source.getAttributeNames()])) {
    const value = source.getAttribute(name);
    if (value === target.getAttribute(name)) continue;
    if (value === null) target.removeAttribute(name);
    else if (name === "style") target.style.cssText = value; // the CSP forbids the attribute
    else target.setAttribute(name, value);
  }
  target.onclick = source.onclick;
  patchChildren(target, [...source.childNodes]);
}

/**
 * Keeps the common prefix, and with it any selection there.
 * @param {Text} target
 * @param {string} text
 */
function patchText(target, text) {
  if (target.data === text) return;
  let offset = 0;
  while (target.data[offset] === text[offset]) offset++;
  target.replaceData(offset, target.length - offset, text.slice(offset));
}
