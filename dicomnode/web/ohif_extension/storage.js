// Stores the objects that OHIF creates (SR, SEG, RTSTRUCT) before OHIF lists them.
// Stock OHIF lists an object first and sends it afterwards, whatever the response.

import { describeFailure, ERROR_TOAST_MS } from "./connection.js";
import { markMeasurementsSaved } from "./measurements.js";

const STORE_TIMEOUT_MS = 120_000;
const FAILURE_TOAST_OPTIONS = { duration: ERROR_TOAST_MS, allowDuplicates: true };

// DICOM JSON tags of a STOW-RS response (PS3.18 annex I).
const FAILED_SOP_SEQUENCE = "00081198";
const REFERENCED_SOP_SEQUENCE = "00081199";
const ERROR_COMMENT = "00000902";

/**
 * @typedef {Record<string, string>} Dataset Attributes by DICOM keyword.
 * @typedef {import("./measurements.js").Measurement} Measurement
 * @typedef {{ dicomDict?: object, measurementData?: Measurement[] }} StoreOptions
 * @typedef {(dataset: Dataset, request: XMLHttpRequest, dicomDict?: object) => Promise<void>}
 *   StoreDataset
 */

/**
 * Return the cause that a STOW-RS response gives for not storing its one object.
 * @param {XMLHttpRequest} request
 * @returns {string}
 */
function getFailureCause(request) {
  if (!request.getResponseHeader("Content-Type")?.includes("json")) {
    return describeFailure(request.status);
  }
  const body = JSON.parse(request.responseText);
  const [item] = body[FAILED_SOP_SEQUENCE]?.Value ?? body[REFERENCED_SOP_SEQUENCE]?.Value ?? [];
  return describeFailure(request.status, body.detail ?? item?.[ERROR_COMMENT]?.Value?.[0]);
}

/**
 * Send one object by STOW-RS, after a new sign-in if the session has expired.
 * Status 202 is a failure here: the node has quarantined or discarded the object.
 * @param {StoreDataset} storeDataset
 * @param {Dataset} dataset
 * @param {object | undefined} dicomDict
 * @param {() => Promise<void>} signIn
 * @returns {Promise<void>}
 */
async function sendDataset(storeDataset, dataset, dicomDict, signIn) {
  const request = Object.assign(new XMLHttpRequest(), { timeout: STORE_TIMEOUT_MS });
  await storeDataset(dataset, request, dicomDict).catch((error) => {
    if (request.readyState !== XMLHttpRequest.DONE) throw error; // raised while encoding
  });
  if (request.status === 401) {
    await signIn();
    return sendDataset(storeDataset, dataset, dicomDict, signIn);
  }
  if (request.status !== 200) throw new Error(`Not saved: ${getFailureCause(request)}`);
}

/**
 * Show a modal dialog while `operation` runs, so that no measurement changes during a save.
 * @param {() => Promise<void>} operation
 * @returns {Promise<void>}
 */
async function blockInputDuring(operation) {
  const dialog = Object.assign(document.createElement("dialog"), {
    className: "similar",
    textContent: "Saving…",
    closedBy: "none",
  });
  dialog.onkeydown = (event) => event.stopPropagation(); // OHIF's hotkeys delete measurements
  document.body.append(dialog);
  dialog.showModal();
  try {
    await operation();
  } finally {
    dialog.remove();
  }
}

/**
 * Replace OHIF's `createStoreFunction` command by one that waits for the node's acknowledgement.
 * Call it once, after OHIF has registered its commands and data sources.
 * @param {{ commandsManager: any, extensionManager: any, servicesManager: any }} managers
 * @param {object} callbacks
 * @param {() => Promise<void>} callbacks.signIn
 * @param {(dataset: Dataset) => void} callbacks.checkStorable Throws to refuse the dataset.
 * @param {(dataset: Dataset) => void} callbacks.onStored
 */
export function installStoreFunction(managers, { signIn, checkStorable, onStored }) {
  const { commandsManager, extensionManager, servicesManager } = managers;
  const { services } = servicesManager;
  const { commandFn: createStockFunction } = commandsManager.getCommand("createStoreFunction");
  const [{ store }] = extensionManager.getDataSources("dicomnode");
  /** @type {StoreDataset} */
  const storeDataset = store.dicom;
  /** @type {WeakSet<Dataset>} */
  const storedDatasets = new WeakSet();
  // The stock function, which lists an object, would send it a second time.
  /** @type {StoreDataset} */
  store.dicom = async (dataset, ...rest) => {
    if (!storedDatasets.has(dataset)) await storeDataset(dataset, ...rest);
  };

  /** @param {{ dataSource?: string }} options */
  function createStoreFunction(options) {
    const listDatasets = createStockFunction(options);
    if (["download", "copyToClipboard"].includes(options.dataSource ?? "")) return listDatasets;
    /** @type {(dicom: Dataset | Dataset[], options?: StoreOptions) => Promise<void>} */
    return async (dicom, { dicomDict, measurementData } = {}) => {
      for (const dataset of [dicom].flat()) {
        await blockInputDuring(() => {
          checkStorable(dataset);
          return sendDataset(storeDataset, dataset, dicomDict, signIn);
        }).catch((error) => {
          // OHIF's own toast lasts 2 s and is not repeated for 30 s. This one takes its place.
          const toast = { title: "Create Report", message: error.message, type: "error" };
          services.uiNotificationService.show({ ...toast, ...FAILURE_TOAST_OPTIONS });
          throw error;
        });
        storedDatasets.add(dataset);
        await listDatasets(dataset);
        if (measurementData) markMeasurementsSaved(services, measurementData);
        onStored(dataset);
      }
    };
  }
  commandsManager.registerCommand("DEFAULT", "createStoreFunction", createStoreFunction);
}
