// Fetches slices: those on the screen first, then their neighbours while nothing else is waited for.

import { request } from "../lib/api.js";

const MOST_BYTES = 384 << 20;
const MOST_AHEAD = 40; // slices to each side
const ARRAYS = { int16: Int16Array, float32: Float32Array };

/** A slice is `{ rows, columns, values }`, or `{ error }`. It is known by its address. */
export class Slices {
  #kept = new Map(); // the least recently used first
  #bytes = 0;
  #fetching = new Set();
  #wants = new Map(); // by viewport
  #holds = 0;
  #signal;

  constructor(signal) {
    this.#signal = signal;
  }

  /** The addresses of a slice, and if it is `fused`, of the PET on it. */
  static addresses(stack, index, fused) {
    return (fused ? ["", "/suv"] : [""]).map((below) => `api/${stack.path(index, below)}`);
  }

  get(address) {
    const slice = this.#kept.get(address);
    if (this.#kept.delete(address)) this.#kept.set(address, slice);
    return slice;
  }

  /** Says where a viewport is and which way it is going. `arrived` is called for each new slice. */
  want(viewport, stack, index, heading, fused, arrived) {
    // Two viewports' neighbours must fit together, or fetching them would never end.
    const fit = MOST_BYTES / (stack.rows * stack.columns * (fused ? 6 : 4)) / 5;
    const reach = Math.max(Math.min(MOST_AHEAD, Math.floor(fit)), 0);
    const cost = (step) => Math.abs(step) * (step * heading < 0 ? 3 : 1);
    const [now, ...soon] = Array.from({ length: 2 * reach + 1 }, (_, i) => i - reach)
      .filter((step) => index + step >= 0 && index + step < stack.count)
      .sort((a, b) => cost(a) - cost(b))
      .map((step) => Slices.addresses(stack, index + step, fused));
    this.#wants.delete(viewport);
    this.#wants.set(viewport, { now, soon: soon.flat(), arrived });
    this.#pump();
  }

  release(viewport) {
    this.#wants.delete(viewport);
  }

  /** Fetches nothing ahead until `work` has settled, so that the node gives it all its time. */
  async yieldTo(work) {
    this.#holds++;
    try {
      return await work;
    } finally {
      this.#holds--;
      this.#pump();
    }
  }

  /** Tries again the slices that have failed. */
  retry() {
    for (const [address, slice] of this.#kept) if (slice.error) this.#kept.delete(address);
    this.#pump();
  }

  #pump() {
    if (this.#signal.aborted) return;
    const wants = [...this.#wants.values()];
    const missing = (address) => !this.#kept.has(address) && !this.#fetching.has(address);
    for (const address of wants.flatMap((want) => want.now)) {
      if (missing(address) && this.#fetching.size < 3) this.#fetch(address);
    }
    if (this.#holds || this.#fetching.size) return;
    const places = wants.map((want) => [want.soon.findIndex(missing), want.soon]);
    const [place, soon] = places.filter(([at]) => at >= 0).sort(([a], [b]) => a - b)[0] ?? [];
    if (soon) this.#fetch(soon[place]);
  }

  async #fetch(address) {
    this.#fetching.add(address);
    const slice = await download(address, this.#signal).catch((error) => ({ error }));
    this.#fetching.delete(address);
    if (slice.error?.status === 409) dispatchEvent(new Event("stored")); // it has new slices
    this.#kept.set(address, slice);
    this.#bytes += slice.values?.byteLength ?? 0;
    for (const [oldest, { values }] of this.#kept) {
      if (this.#bytes <= MOST_BYTES) break;
      this.#kept.delete(oldest);
      this.#bytes -= values?.byteLength ?? 0;
    }
    for (const want of this.#wants.values()) want.arrived();
    this.#pump();
  }
}

async function download(address, signal) {
  const response = await request(address, { signal });
  const header = (name) => response.headers.get(`X-${name}`);
  const values = new ARRAYS[header("Type")](await response.arrayBuffer());
  return { rows: Number(header("Rows")), columns: Number(header("Columns")), values, isPreview: header("Preview") === "1" };
}
