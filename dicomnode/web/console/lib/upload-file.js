// Sends one DICOM or ZIP file to the node, and reads the outcome of each file in it.

import { request } from "./api.js";

/**
 * @typedef {"new" | "corrected" | "repeated" | "conflicting" | "undecided" | "excluded" | "skipped" | "failed"} Outcome
 * @typedef {{ name: string, outcome: Outcome, study: string, detail: string }} FileResult
 */

/**
 * Never throws: a request that fails gives a "failed" result for `name`.
 * @param {File} file
 * @param {string} name Its path, relative to what was dropped or chosen.
 * @returns {AsyncGenerator<FileResult>}
 */
export async function* uploadFile(file, name) {
  let resultCount = 0;
  try {
    const headers = { "X-File-Name": encodeURIComponent(name.toWellFormed()) };
    const response = await request("dicom-web/files", { method: "POST", headers, body: file });
    for await (const line of readLines(/** @type {ReadableStream} */ (response.body))) {
      resultCount++;
      yield JSON.parse(line);
    }
  } catch (error) {
    const { message } = /** @type {Error} */ (error);
    const detail = resultCount ? `the response ended after ${resultCount} of its files: add it again` : message;
    yield { name, outcome: "failed", study: "", detail };
  }
}

/** @param {ReadableStream} body */
async function* readLines(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let remainder = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (remainder + chunk.value).split("\n");
    remainder = lines.pop() ?? "";
    yield* lines.filter(Boolean);
  }
}
