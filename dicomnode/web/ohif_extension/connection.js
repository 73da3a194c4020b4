// Failed requests to the node: an expired session is renewed, and other failures name their cause.

export const ERROR_TOAST_MS = 15_000;

class ImageRequestError extends Error {}

/**
 * Return a sentence for a failed request.
 * @param {number} status The HTTP status, or 0 if no response arrived.
 * @param {unknown} [detail] The `detail` of the node's JSON response. A proxy's has none.
 * @returns {string}
 */
export function describeFailure(status, detail) {
  if (typeof detail === "string") return detail;
  if (status && status < 502) return `The node responded with HTTP status ${status}.`;
  return `The node at ${location.host} does not respond: it is stopped, or the network is down.`;
}

/**
 * Make the data source's QIDO-RS searches repeat after a new sign-in, and fail with the cause.
 * OHIF would report an expired session as a study that does not exist.
 * @param {any} dataSource
 * @param {() => Promise<void>} signIn
 */
export function wrapSearches(dataSource, signIn) {
  for (const level of [dataSource.query.studies, dataSource.query.series]) {
    const search = level.search.bind(level);
    /** @type {(...parameters: unknown[]) => Promise<unknown>} */
    level.search = async (...parameters) => {
      try {
        return await search(...parameters);
      } catch (error) {
        const { status, response } = /** @type {{ status?: number, response?: any }} */ (error);
        if (status === undefined) throw error;
        if (status !== 401) {
          throw new Error(describeFailure(status, response?.detail), { cause: error });
        }
        await signIn();
        return level.search(...parameters);
      }
    };
  }
}

/**
 * Make image requests repeat after a new sign-in, and show the cause of any other failure.
 * Cornerstone leaves such a rejection unhandled, which OHIF shows as "Something went wrong".
 * @param {any} services OHIF's services, by name.
 * @param {() => Promise<void>} signIn
 */
export function wrapImageRequests(services, signIn) {
  const nativeFetch = window.fetch;
  window.fetch = async (resource, options) => {
    if (!String(resource).includes("/dicom-web/")) return nativeFetch(resource, options);
    const response = await nativeFetch(resource, options).catch(() => Response.error());
    if (response.ok) return response;
    if (response.status !== 401) {
      const { detail } = await response.json().catch(() => ({}));
      throw new ImageRequestError(describeFailure(response.status, detail));
    }
    await signIn();
    return window.fetch(resource, options);
  };
  window.addEventListener("unhandledrejection", (event) => {
    if (!(event.reason instanceof ImageRequestError)) return;
    event.stopImmediatePropagation();
    const toast = { title: "Image not loaded", message: event.reason.message, type: "error" };
    services.uiNotificationService.show({ ...toast, duration: ERROR_TOAST_MS });
  });
}
