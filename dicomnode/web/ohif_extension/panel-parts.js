// Parts of the "Similar cases" panel. Text from DICOM is only ever set as text.

/**
 * @param {string} tag
 * @param {Record<string, string>} properties
 */
const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);

/**
 * Return a button that copies `sentence`. Without a clipboard, it shows the sentence selected.
 * @param {Promise<string | undefined>} sentence
 */
export function createCopyButton(sentence) {
  const button = createElement("button", { className: "link", textContent: "Copy measurements" });
  button.onclick = async () => {
    const text = await sentence;
    if (!text) return void (button.textContent = "Not loaded: search again");
    try {
      await navigator.clipboard.writeText(text);
      button.textContent = "Copied";
    } catch {
      const paragraph = createElement("p", { textContent: text });
      button.replaceWith(paragraph);
      getSelection()?.selectAllChildren(paragraph);
    }
  };
  return button;
}

/**
 * Return a list of sites to filter by, or null if there is none.
 * @param {string[]} sites
 * @param {string} selectedSite Empty for any.
 * @param {(site: string) => unknown} onChange
 */
export function createSiteFilter(sites, selectedSite, onChange) {
  const names = [...new Set([selectedSite, ...sites])].filter(Boolean).sort();
  if (!names.length) return null;
  const select = document.createElement("select");
  select.ariaLabel = "Site";
  select.append(new Option("Any site", ""), ...names.map((name) => new Option(name, name)));
  select.value = selectedSite;
  select.onchange = () => onChange(select.value);
  return select;
}

/**
 * Return the facts of the query and of a hit side by side.
 * @param {Record<string, string>} queryFacts
 * @param {Record<string, string>} hitFacts
 */
export function createComparisonTable(queryFacts, hitFacts) {
  const table = document.createElement("table");
  table.ariaLabel = "Why it matched";
  const names = Object.keys(queryFacts).filter((name) => name in hitFacts && name !== "Source");
  const rows = names.map((name) => [name, queryFacts[name], hitFacts[name]]);
  for (const [index, texts] of [["", "This study", "This hit"], ...rows].entries()) {
    const cells = texts.map((textContent, column) =>
      createElement(index && column ? "td" : "th", { textContent }),
    );
    table.insertRow().append(...cells);
  }
  return table;
}
