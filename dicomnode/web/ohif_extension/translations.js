// OHIF 3.14 labels the button that stores an SR "Save". The manual and readers know it by the
// label of earlier releases, whose translations OHIF still ships.

const NAMESPACE = "MeasurementTable";

/**
 * OHIF passes its i18next instance to no extension, but to a React provider above every route.
 * @returns {any}
 */
function findI18next() {
  const [, container] =
    Object.entries(document.getElementById("root") ?? {}).find(([key]) =>
      key.startsWith("__reactContainer$"),
    ) ?? [];
  const fibers = [container?.stateNode.current];
  for (const fiber of fibers) {
    if (fiber?.memoizedProps?.i18n) return fiber.memoizedProps.i18n;
    fibers.push(...[fiber?.child, fiber?.sibling].filter(Boolean));
  }
}

/** Call it once OHIF has rendered, and before the measurements panel opens. */
export function restoreCreateSrLabel() {
  const i18next = findI18next();
  for (const language of Object.keys(i18next?.store.data ?? {})) {
    const label = i18next.getResource(language, NAMESPACE, "Create SR");
    if (label) i18next.addResource(language, NAMESPACE, "Save", label);
  }
}
