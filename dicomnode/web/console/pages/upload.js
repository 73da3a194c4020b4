// Adds files and folders that are dropped on the page or chosen, and says how it went.

import { session } from "../lib/api.js";
import { button, fill, h } from "../lib/dom.js";
import { notify, pin } from "../lib/notices.js";
import { uploadFile } from "../lib/upload-file.js";
import { count, sentence } from "../lib/words.js";
import { createUploadSummary } from "./upload-summary.js";

const PARALLEL_UPLOAD_COUNT = 3;

// A file that is dropped anywhere else would take the page's place.
for (const type of ["dragover", "drop"]) addEventListener(type, (event) => event.preventDefault());

addEventListener("drop", ({ dataTransfer }) => {
  if (!dataTransfer.types.includes("Files") || session.isAdministrator) return;
  if (session.caller) pin(h("p.warning", "Nothing was added: only an administrator can add files."));
  else notify("Nothing was added: sign in first.");
});

/** Takes drops until the signal ends, and returns buttons that do the same. */
export function acceptFiles(signal) {
  const hover = (on) => document.body.classList.toggle("dropping", on);
  const listen = (type, listener) => addEventListener(type, listener, { signal });
  listen("dragenter", (event) => hover(event.dataTransfer.types.includes("Files")));
  listen("dragleave", (event) => event.relatedTarget || hover(false));
  listen("drop", ({ dataTransfer }) => {
    hover(false);
    const items = [...dataTransfer.items].filter((item) => item.kind === "file");
    // The items are gone once this event ends, so each is asked at once.
    const found = items.map((item) => filesIn(item.webkitGetAsEntry() ?? item.getAsFile()));
    if (items.length) upload(Promise.all(found).then((lists) => lists.flat()));
  });
  return [chooser("Add files", { multiple: true }), chooser("Add folder", { webkitdirectory: true })];
}

function chooser(text, properties) {
  const onchange = ({ target }) => upload([...target.files].map((file) => [file, file.webkitRelativePath || file.name]));
  return button(text, () => h("input", { type: "file", onchange, ...properties }).click());
}

async function filesIn(entry) {
  if (entry instanceof File) return [[entry, entry.name]];
  if (entry.isFile) return [[await new Promise((resolve, reject) => entry.file(resolve, reject)), entry.fullPath.slice(1)]];
  const reader = entry.createReader();
  const lists = [];
  for (;;) {
    const some = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (!some.length) return lists.flat();
    lists.push(...(await Promise.all(some.map(filesIn))));
  }
}

async function upload(found) {
  const progress = h("progress", { ariaLabel: "Upload" });
  const status = h("p", "Adding files…");
  const notice = pin(status, progress);
  const results = [];
  let failure = "";
  const warn = (event) => event.preventDefault();
  addEventListener("beforeunload", warn);
  try {
    const files = await found;
    const queue = files.values();
    if (files.length > 1) Object.assign(progress, { max: files.length, value: 0 });
    const uploadQueue = async () => {
      for (const [file, name] of queue) {
        if (!session.caller) return;
        for await (const result of uploadFile(file, name)) {
          status.textContent = `Adding files… ${count(results.push(result), "file")} so far.`;
        }
        if (files.length > 1) progress.value++;
      }
    };
    await Promise.all(Array.from({ length: PARALLEL_UPLOAD_COUNT }, uploadQueue));
  } catch (error) {
    failure = sentence(`the files could not be listed: ${error.message}`);
  }
  removeEventListener("beforeunload", warn);
  if (!session.caller) return;
  const summary = failure ? h("p.error", failure) : createUploadSummary(results);
  if (notice.isConnected) fill(notice, summary);
  else pin(summary);
  if (results.every(({ outcome }) => outcome === "new")) {
    summary.querySelector("a")?.addEventListener("click", () => summary.closest(".notice").remove());
  }
  dispatchEvent(new Event("stored"));
}
