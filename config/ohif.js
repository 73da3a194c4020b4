// The app-config.js of a stock OHIF 3.14 that the node serves: see docs/viewers.md.
// It adds a "Find similar" button and a panel of results. Text from DICOM is only ever set as text.

window.config = async ({ servicesManager }) => {
  const BASE = "/ohif";
  const COUNT = 10;
  const PANEL = "dicomnode.panelModule.similar";
  const COMPARE = "@ohif/hpCompare";
  const DISCLAIMER = "Earlier cases for reference. Not a diagnosis. Not a certified medical device.";
  const HINT = "Measure a lesion, then press Find similar. A PET-CT needs no mark.";
  const LOCALIZER_NOTE = "A measurement on a scout cannot be searched for, and was not used.";
  const OTHER_STUDY_NOTE = "The measurement on the other study was not used.";
  const COMPARISON_TAB = "comparison";

  const importModules = (...names) =>
    Promise.all(names.map((name) => import(`/ohif-extension/${name}.js`)));
  const [connection, frames, identities, lock, measurements, protocols, storage, translations, webgl] =
    await importModules(
      ...["connection", "frames", "identities", "lock", "measurements", "protocols", "storage"],
      ...["translations", "webgl"],
    );
  const [outlines, panelParts] = await importModules("outlines", "panel-parts");
  const { capital, joined, provenance } = await import("/console/lib/words.js");

  const { services } = servicesManager;
  const parameters = () => new URLSearchParams(location.search);

  function element(tag, properties = {}, ...children) {
    const made = Object.assign(document.createElement(tag), properties);
    made.append(...children.filter(Boolean));
    return made;
  }

  const line = (className, text) => text && element("div", { className, title: text }, text);

  // The node

  async function api(path, body) {
    const post = { method: "POST", headers: { "Content-Type": "application/json" } };
    const options = body && { ...post, body: JSON.stringify(body) };
    const response = await fetch(`/api/${path}`, options).catch(() => Response.error());
    if (response.status === 401) {
      await signIn();
      return api(path, body);
    }
    if (response.ok) return response.json();
    const reply = await response.json().catch(() => ({}));
    throw new Error(connection.describeFailure(response.status, reply.detail));
  }

  /** Resolve once the browser has a session. The page stays, and with it any unsaved marks. */
  const signIn = () => sessionLock.waitForSession();
  const sessionLock = new lock.SessionLock(() => hasAnnotations());
  const hitIdentities = new identities.HitIdentities(services, api);

  // Asking

  /** Return a measurement's points in patient mm, in the forms that the node reads. */
  function pointsOf({ toolName, points, metadata }) {
    if (toolName === "ArrowAnnotate") return [points[0]];
    if (toolName === "CircleROI") return circle(metadata.viewPlaneNormal, ...points);
    const step = Math.ceil(points.length / 200);
    return points.filter((_, index) => index % step === 0);
  }

  function circle(normal, centre, rim) {
    const u = rim.map((value, axis) => value - centre[axis]);
    const v = [1, 2, 0].map((i) => normal[i] * u[(i + 1) % 3] - normal[(i + 1) % 3] * u[i]);
    return Array.from({ length: 32 }, (_, step) => {
      const angle = (step * Math.PI) / 16;
      return centre.map((c, axis) => c + u[axis] * Math.cos(angle) + v[axis] * Math.sin(angle));
    });
  }

  function activeViewport() {
    const id = services.viewportGridService.getActiveViewportId();
    return services.cornerstoneViewportService.getCornerstoneViewport(id);
  }

  /** In a comparison it is the reader's study, whichever viewport is active. */
  function getQueryStudy() {
    const { viewportGridService: grid, displaySetService } = services;
    const [shown] = grid.getDisplaySetsUIDsForViewport(grid.getActiveViewportId()) ?? [];
    const displaySet = shown && displaySetService.getDisplaySetByUID(shown);
    return compared()[0] ?? displaySet?.StudyInstanceUID;
  }

  function getQuestionFromUrl() {
    const names = ["similarTo", "similarBox", "similarPoints", "similarSite"];
    const [to, box, points, site] = names.map((name) => parameters().get(name));
    return to && { to, ...(box && { box }), ...(points && { points }), ...(site && { site }) };
  }

  function isOnLocalizer({ displaySetInstanceUID, SOPInstanceUID }) {
    const { instances } = services.displaySetService.getDisplaySetByUID(displaySetInstanceUID);
    const image = instances.find((instance) => instance.SOPInstanceUID === SOPInstanceUID);
    return image?.ImageType?.includes("LOCALIZER");
  }

  /** Return the question for the selected measurement, or the newest, or else the study in view. */
  async function questionInView() {
    const study = getQueryStudy();
    if (!study) throw new Error("Show a series first.");
    const selected = cornerstoneTools.annotation.selection.getAnnotationsSelected();
    const chooseMark = (marks) =>
      marks.findLast((each) => selected.includes(each.uid)) ?? marks.at(-1);
    const drawn = services.measurementService.getMeasurements((each) => each.points?.length);
    const marks = drawn.filter((each) => each.referenceStudyUID === study);
    const mark = chooseMark(marks.filter((each) => !isOnLocalizer(each)));
    const isOnHit = compared().length > 0 && chooseMark(drawn) !== chooseMark(marks);
    const note = isOnHit ? OTHER_STUDY_NOTE : chooseMark(marks) !== mark && LOCALIZER_NOTE;
    if (!mark) return { ...(getQuestionFromUrl() ?? { to: study }), note };
    const to = mark.SOPInstanceUID ?? mark.referenceSeriesUID;
    const points = pointsOf(mark).map((point) => [...point].map((mm) => Number(mm.toFixed(3))));
    const { box } = await api("grow", { to, points });
    return { to, box: box.join(","), points: points.join(","), note };
  }

  let latest = null; // so that a slow answer cannot replace a later one
  let answer = null;
  let comparedHit = null; // stays framed if a later answer lacks it
  const outlinesByCase = new WeakMap(); // of a query or hit, once loaded
  let uncentredViewportIds = new Set(); // each scrolls to its case as soon as it has an image

  async function ask(asked) {
    const mine = (latest = {});
    show(element("p", { role: "status" }, "Searching…"));
    services.panelService.activatePanel(PANEL, true);
    let notice = null;
    try {
      const { note, ...question } = await asked;
      notice = note && element("p", { className: "caution", role: "note" }, note);
      lastQuestion = asked;
      const search = new URLSearchParams({ ...question, count: COUNT, identify: false });
      if (outcomeCheckbox.checked) search.set("known_outcome", true);
      const found = await api(`similar?${search}`);
      if (latest !== mine) return;
      answer = found;
      // Without a measurement the case may be on any slice. A comparison opens at its cases.
      if (question.to === answer.query.study && (comparedHit || !compared().length)) {
        uncentredViewportIds = new Set(services.viewportGridService.getState().viewports.keys());
      }
      comparedHit = answer.hits.find((hit) => hit.study === compared()[1]) ?? comparedHit;
      if (answer.hits.includes(comparedHit)) loadOutline(comparedHit, `hits/${comparedHit.rank}/`);
      showAnswer(answer, question, notice, loadOutline(answer.query, ""));
      if (found.can_search_prior) addPrior(mine, search, question, notice);
    } catch (error) {
      if (latest !== mine) return;
      if (!compared().length) answer = null;
      show(notice, element("p", { role: "alert" }, error.message));
    }
    cornerstone.getEnabledElements().forEach(({ viewport }) => frameLesion(viewport.element));
  }

  /** The search in earlier CTs takes seconds, so it follows the hits. */
  async function addPrior(token, search, question, notice) {
    const found = await api(`similar?${search}&prior=true`).catch((error) => ({ error }));
    if (latest !== token) return;
    const alert = found.error && element("p", { role: "alert" }, `No prior: ${found.error.message}`);
    if (alert) return panel.querySelector(".results").prepend(alert);
    if (!found.prior) return;
    answer = found;
    showAnswer(answer, question, notice, loadOutline(answer.query, ""));
  }

  /** Without its outline, a lesion still has its frame. */
  async function loadOutline(found, path) {
    if (!found.measurements) return null;
    const outline = await api(`answers/${answer.answer_kos}/${path}outline`).catch(() => null);
    outlinesByCase.set(found, outline);
    cornerstone.getEnabledElements().forEach(({ viewport }) => frameLesion(viewport.element));
    return outline;
  }

  // The panel

  const panel = element("section", { className: "similar", ariaLabel: "Similar cases" });

  const petctButton = element(
    "button",
    { title: "Search by the PET-CT, without a measurement", hidden: true },
    "Whole PET-CT",
  );
  petctButton.onclick = () => ask({ to: getQueryStudy() });

  let lastQuestion = null;
  const outcomeCheckbox = element("input", { type: "checkbox" });
  outcomeCheckbox.onchange = () => lastQuestion && ask(lastQuestion);
  const outcomeFilter = element("label", {}, outcomeCheckbox, " Known outcome only");

  function updatePetctButton() {
    const study = getQueryStudy();
    petctButton.hidden = !services.displaySetService
      .getActiveDisplaySets()
      .some((each) => each.StudyInstanceUID === study && each.Modality === "PT");
  }

  function show(...content) {
    const button = element("button", { onclick: () => ask(questionInView()) }, "Find similar");
    const results = element("div", { className: "results" }, ...content);
    const actions = element("div", { className: "actions" }, button, petctButton);
    const footer = element("footer", {}, DISCLAIMER, sessionLock.createAccountLine());
    panel.replaceChildren(actions, outcomeFilter, results, footer);
  }

  function showAnswer(result, question, notice, outline) {
    const { query, hits, caution, answer_kos } = result;
    const size = Math.round(96 * Math.max(devicePixelRatio, 1)); // a shrunken outline fades
    const picture = (path) =>
      element("img", { src: `/api/answers/${answer_kos}/${path}picture?size=${size}`, alt: "" });
    const words = (...lines) => element("div", {}, ...lines);
    function row(hit) {
      const label = hitIdentities.getLabel(hit);
      const isRepeated = hit.outcome?.term.toLowerCase() === label?.text.toLowerCase();
      const href = BASE + comparison(query, hit, question);
      const link = element(
        "a",
        { className: "case", href, target: COMPARISON_TAB, onclick: openHit },
        picture(`hits/${hit.rank}/`),
        words(
          line("name", `${hit.rank}. ${capital(hit.outcome?.term ?? "") || (label?.text ?? "No label")}`),
          line("", capital(hit.outcome_basis)),
          line("", label && !isRepeated && joined(hit.outcome && label.text, capital(provenance(label)))),
          line("", joined(hit.measure, hit.box && capital(hit.site_text || "site unknown"))),
          line("", capital(joined(hit.source_text, hit.labeller))),
          line(hit.close ? "" : "caution", capital(hit.closeness_text)),
        ),
      );
      link.ariaCurrent = hit.study === compared()[1];
      const identity = hitIdentities.createIdentityRow(hit, () => {
        const revealed = row(hit);
        made.replaceWith(revealed);
        revealed.lastChild.focus({ preventScroll: true });
      });
      const table = hit.study === compared()[1] && panelParts.createComparisonTable(query.facts, hit.facts);
      const made = element("div", { className: "hit" }, link, table, identity);
      return made;
    }
    const rows = hits.map(row);
    const href = `/#/study/${encodeURIComponent(query.study)}?${new URLSearchParams(question)}`;
    const more = element("a", { href, target: "console" }, "Open in the console");
    const facts = (query.box ? query.fact_lines : [query.measure]).map((text) => line("fact", text));
    const copy = query.measurements && panelParts.createCopyButton(outline.then((o) => o?.sentence));
    const asked = words(line("name", "Asked about"), ...facts, copy, more);
    const note = line(query.measurements ? "note" : "note caution", query.measurement_note);
    const head = element("div", { className: "case" }, picture(""), asked, note);
    const sites = query.box ? hits.map((hit) => hit.site || "unknown") : [];
    const filter = panelParts.createSiteFilter(sites, question.site ?? "", (site) => ask({ ...question, site }));
    const counts = hits.some((hit) => hit.outcome) && result.outcome_counts &&
      element("p", {}, line("name", result.outcome_counts), line("note", result.outcome_note));
    const prior = result.prior && element("p", {}, result.prior.text);
    show(notice, head, prior, filter, caution && element("p", { className: "caution" }, caution), counts, ...rows);
  }

  /** OHIF keeps React to itself, so this is React 19's element for a div that holds the panel. */
  const holdPanel = (div) => div?.append(panel);
  const Panel = () => ({
    $$typeof: Symbol.for("react.transitional.element"),
    type: "div",
    key: null,
    props: { ref: holdPanel, style: { height: "100%", minHeight: 0 } },
  });

  // A hit beside the query

  const compared = () =>
    parameters().has("similarTo") ? parameters().get("StudyInstanceUIDs").split(",") : [];

  const shows = (viewport, { series }) =>
    viewport?.getCurrentImageId?.()?.includes(`/series/${series}/`);

  function comparison(query, hit, question) {
    const petctLayout = query.kind !== "lesion" && {
      hangingProtocolId: protocols.PETCT_PROTOCOL_ID,
      stageId: "2x2",
      similarSeries: [query.series, hit.series, query.pet_series, hit.pet_series],
    };
    const search = new URLSearchParams({
      StudyInstanceUIDs: [query.study, hit.study],
      hangingProtocolId: COMPARE,
      stageId: "2x1",
      initialSOPInstanceUID: [query.image, hit.image],
      similarCentres: [...query.centre, ...hit.centre].map((mm) => mm.toFixed(2)),
      similarTo: question.to,
      ...(question.box && { similarBox: question.box }),
      ...(question.points && { similarPoints: question.points }),
      ...(question.site && { similarSite: question.site }),
      ...petctLayout,
    });
    return `/viewer?${search}`;
  }

  /** Leaving a page drops its measurements, so a hit opens in another tab unless there are none. */
  function openHit(event) {
    const link = new URL(event.currentTarget.href);
    const viewport = activeViewport();
    const range = shows(viewport, answer.query) && viewport.getProperties().voiRange;
    if (range) link.searchParams.set("similarWindow", [range.lower, range.upper]);
    event.currentTarget.href = link;
    if (compared().length && !hasAnnotations() && !event.ctrlKey && !event.metaKey) {
      event.preventDefault();
      const to = `/viewer${link.search}`; // replaced, since Back would drop later measurements
      commandsManager.run("navigateHistory", { to, options: { replace: true } });
    }
  }

  const hasAnnotations = () =>
    services.measurementService?.getMeasurements().length ||
    services.segmentationService?.getSegmentations().length;

  /** A hit's link reloads the tab named COMPARISON_TAB, so a tab with work in it has no name. */
  function releaseTabName() {
    if (window.name === COMPARISON_TAB) window.name = "";
  }

  /** Have the stock protocol open both series at their lesion, in the reader's window. */
  function prepareComparison() {
    const [lower, upper] = (parameters().get("similarWindow") ?? "").split(",").map(Number);
    const voi = { windowWidth: upper - lower + 1, windowCenter: (lower + upper + 1) / 2 };
    const options = upper > lower ? { voi } : {};
    const custom = protocols.INITIAL_IMAGE_ATTRIBUTE;
    for (const stage of services.hangingProtocolService.getProtocolById(COMPARE).stages) {
      stage.id = stage.name;
      for (const viewport of stage.viewports) {
        viewport.viewportOptions.initialImageOptions = { custom };
        viewport.displaySets[0].options = options;
      }
    }
    const seriesUids = parameters().get("similarSeries")?.split(",");
    if (!seriesUids) return;
    const protocol = protocols.createPetCtProtocol(seriesUids, options);
    services.hangingProtocolService.addProtocol(protocol.id, protocol);
  }

  /** Frame the lesion on each slice that passes through it. The frame is no measurement. */
  function frameLesion(host) {
    host.querySelectorAll(".similar-frame, .similar-outline").forEach((old) => old.remove());
    const viewport = cornerstone.getEnabledElement(host)?.viewport;
    if (!viewport?.getImageData()) return;
    const cases = [answer?.query, comparedHit].filter(Boolean);
    const shown = frames.findDisplayedCase(services, viewport.id, cases);
    if (!shown) return;
    if (uncentredViewportIds.delete(viewport.id)) frames.jumpToCase(viewport, shown);
    const place = frames.projectCase(viewport, shown);
    if (!place) return;
    const frame = element("div", { className: "similar-frame" });
    frame.classList.toggle("focus", !shown.box);
    frame.classList.toggle("with-panel", !compared().length);
    for (const [side, px] of Object.entries(place)) frame.style[side] = `${px}px`;
    host.append(frame);
    const overlay = outlines.createOutlineOverlay(viewport, outlinesByCase.get(shown)?.contours ?? []);
    overlay?.classList.toggle("with-panel", !compared().length);
    if (overlay) host.append(overlay);
  }

  /** The study browser also offers the hit's priors. */
  function isOtherPatient(image) {
    const readerSet = services.displaySetService
      .getActiveDisplaySets()
      .find(({ instance }) => instance && instance.StudyInstanceUID === compared()[0]);
    return Boolean(readerSet && image) && image.PatientID !== readerSet.instance.PatientID;
  }

  /** Two patients are on the screen, so each image says whose it is. */
  const whose = {
    id: "similar",
    inheritsFrom: "ohif.overlayItem",
    color: "#ffc845",
    condition: ({ referenceInstance }) =>
      compared().includes(referenceInstance?.StudyInstanceUID) || isOtherPatient(referenceInstance),
    contentF: ({ referenceInstance }) =>
      referenceInstance.StudyInstanceUID === compared()[0] ? "ASKED ABOUT" : "OTHER PATIENT",
  };

  // OHIF

  let commandsManager = null;
  let subscriptions = [];

  function onStored({ Modality, StudyInstanceUID, SOPInstanceUID }) {
    const isReaders = !compared().length || StudyInstanceUID === compared()[0];
    if (Modality === "SR" && isReaders) ask({ to: SOPInstanceUID });
  }

  const isInMode = (routeName) => location.pathname.split("/")[2] === routeName;

  const extension = {
    id: "dicomnode",
    getPanelModule: () => [
      { name: "similar", iconName: "icon-search", label: "Similar cases", component: Panel },
    ],
    preRegistration(managers) {
      ({ commandsManager } = managers);
      const [dataSource] = managers.extensionManager.getDataSources("dicomnode");
      services.hangingProtocolService.addCustomAttribute(
        protocols.INITIAL_IMAGE_ATTRIBUTE,
        "The slice at which a compared series opens",
        ([shown]) => shown && protocols.findInitialImage(cornerstone, dataSource, shown),
      );
      const checkStorable = (dataset) => hitIdentities.checkStorable(dataset);
      storage.installStoreFunction(managers, { signIn, checkStorable, onStored });
      connection.wrapSearches(dataSource, signIn);
    },
    onModeEnter() {
      const { displaySetService: sets, viewportGridService: grid } = services;
      const { measurementService, segmentationService, cornerstoneViewportService } = services;
      const { MEASUREMENT_ADDED, RAW_MEASUREMENT_ADDED } = measurementService.EVENTS;
      const { SEGMENTATION_ADDED } = segmentationService.EVENTS;
      if (!compared().length) releaseTabName();
      const [studyUid] = parameters().get("StudyInstanceUIDs")?.split(",") ?? [];
      if (hitIdentities.isMasked(studyUid)) location.reload(); // a former hit, opened from the list
      translations.restoreCreateSrLabel();
      subscriptions = [
        sets.subscribe(sets.EVENTS.DISPLAY_SETS_ADDED, () => hitIdentities.restoreHeaders()),
        { unsubscribe: webgl.reserveWebGlContext(cornerstone, cornerstoneViewportService) },
        measurementService.subscribe(MEASUREMENT_ADDED, releaseTabName),
        measurementService.subscribe(RAW_MEASUREMENT_ADDED, releaseTabName),
        segmentationService.subscribe(SEGMENTATION_ADDED, releaseTabName),
      ];
      if (!isInMode("viewer") && !isInMode("tmtv")) return; // OHIF has other modes
      show(element("p", {}, HINT));
      services.toolbarService.updateSection("primary", [button.id]);
      subscriptions.push(
        sets.subscribe(sets.EVENTS.DISPLAY_SETS_ADDED, updatePetctButton),
        grid.subscribe(grid.EVENTS.ACTIVE_VIEWPORT_ID_CHANGED, updatePetctButton),
      );
      if (!isInMode("viewer")) return;
      prepareComparison();
      subscriptions.push(
        measurements.trackEveryStudy(services, commandsManager),
        ...measurements.showLoadedMeasurements(services),
        grid.subscribe(grid.EVENTS.VIEWPORTS_READY, () => {
          if (getQuestionFromUrl() && !latest) ask(getQuestionFromUrl());
        }),
      );
    },
    onModeExit() {
      latest = answer = comparedHit = null;
      uncentredViewportIds.clear();
      subscriptions.splice(0).forEach((each) => each.unsubscribe());
    },
  };

  const button = {
    id: "FindSimilar",
    uiType: "ohif.toolButton",
    props: {
      label: "Find similar",
      icon: "icon-search",
      className: "similar-tool",
      tooltip: "Earlier cases like the selected measurement",
      commands: () => void ask(questionInView()),
      evaluate: "evaluate.action",
    },
  };

  const STYLE = `
    .similar { color: hsl(var(--foreground)); font-size: 13px; line-height: 1.35; }
    section.similar { display: flex; flex-direction: column; gap: 8px; height: 100%; padding: 8px; }
    .similar button { padding: 6px 12px; border-radius: 4px; background: hsl(var(--secondary)); }
    .similar .actions { display: flex; gap: 8px; }
    .similar .actions button { flex: 1; white-space: nowrap; }
    .similar button:hover { background: hsl(var(--primary)); }
    .similar .results { flex: 1; min-height: 0; overflow-y: auto; scrollbar-width: thin;
      scrollbar-color: hsl(var(--input)) transparent; }
    .similar p { margin: 8px 4px; }
    .similar .case { display: grid; grid-template-columns: 96px minmax(0, 1fr); gap: 8px;
      padding: 4px; border-radius: 4px; color: hsl(var(--muted-foreground)); font-size: 12px; }
    .similar div.case { margin-bottom: 4px; border-bottom: 1px solid hsl(var(--input)); }
    .similar .hit { margin-bottom: 4px; border-radius: 4px; }
    .similar .hit:has(> a:is(:hover, :focus-visible, [aria-current="true"])) {
      background: hsl(var(--accent)); }
    .similar .identity { display: flex; flex-wrap: wrap; justify-content: space-between;
      padding: 0 4px 4px; outline: none; color: hsl(var(--muted-foreground)); font-size: 12px; }
    .similar .identity.revealed { display: grid; overflow-wrap: anywhere; }
    .similar .identity b { color: hsl(var(--foreground)); font-weight: 600; }
    .similar div.case a { color: hsl(var(--primary)); text-decoration: underline; }
    .similar img { width: 96px; height: 96px; border-radius: 2px; background: black; }
    .similar .name { color: hsl(var(--foreground)); font-size: 13px; font-weight: 600;
      max-height: 2.7em; overflow: hidden; overflow-wrap: anywhere; }
    .similar .caution, .similar [role="alert"] { color: #ffc845; }
    .similar .account { display: flex; justify-content: space-between; gap: 8px; margin-top: 4px; }
    .similar button.link { flex: none; padding: 0; background: none; color: hsl(var(--primary));
      text-decoration: underline; }
    .similar footer { color: hsl(var(--muted-foreground)); font-size: 11px; }
    button.similar-tool { width: auto; padding: 0 12px; font-size: 14px; white-space: nowrap; }
    button.similar-tool svg { display: none; } /* it would be taken for Zoom */
    button.similar-tool::after { content: attr(aria-label); }
    .similar-frame { position: absolute; outline: 1.5px solid #ffc845; outline-offset: 3px;
      filter: drop-shadow(0 0 1px black); pointer-events: none; } /* a PET may be white */
    .similar-frame.focus { border-radius: 50%; }
    .similar-outline { position: absolute; inset: 0; width: 100%; height: 100%; fill: none;
      stroke: #3ce682; stroke-width: 1.25px; pointer-events: none; }
    body:not(:has(section.similar)) :is(.similar-frame, .similar-outline).with-panel {
      display: none; }
    .similar .fact::first-letter, .similar td::first-letter { text-transform: uppercase; }
    .similar .note { grid-column: 1 / -1; font-size: 11px; }
    .similar div.case :is(a, button) { display: block; }
    .similar select { width: 100%; margin-bottom: 4px; padding: 4px; border-radius: 4px;
      background: hsl(var(--secondary)); }
    .similar table { width: 100%; margin-bottom: 4px; font-size: 12px; }
    .similar :is(th, td) { padding: 1px 4px; text-align: left; vertical-align: top; }
    .similar th { color: hsl(var(--muted-foreground)); font-weight: 400; }
    dialog.similar { width: 320px; padding: 24px; border-radius: 8px;
      background: hsl(var(--popover)); }
    .similar form, .similar label { display: grid; gap: 8px; }
    .similar input { padding: 6px; border: 1px solid hsl(var(--input)); background: black; }`;

  document.head.append(element("style", {}, STYLE));
  // Loaded before the sign-in form is shown, which would otherwise move under the pointer.
  await new Promise((resolve) => {
    const link = { rel: "stylesheet", href: "/ohif-extension/lock.css" };
    document.head.append(element("link", { ...link, onload: resolve, onerror: resolve }));
  });

  function onImageRendered({ detail }) {
    frameLesion(detail.element);
    updatePetctButton();
  }

  document.addEventListener("CORNERSTONE_IMAGE_RENDERED", onImageRendered, { capture: true });
  window.addEventListener("beforeunload", (event) => {
    if (hasAnnotations() && measurements.hasUnsavedMeasurements(services)) event.preventDefault();
  });
  hitIdentities.maskRequests(() => compared()[1]);
  connection.wrapImageRequests(services, signIn);
  await signIn();

  const layoutInstance = { props: { leftPanelClosed: { $set: compared().length > 0 } } };
  const additions = { toolbarButtons: { $push: [button] }, rightPanels: { $push: [PANEL] } };
  // For the study list's Description, whose stock width hides the MRN column at 1366 px.
  const narrowColumn = { minWidth: 120, headerClassName: "", cellClassName: "" };
  const root = `${location.origin}/dicom-web`;
  return {
    routerBasename: BASE,
    showStudyList: true,
    extensions: [extension],
    modes: [],
    modesConfiguration: { "@ohif/mode-longitudinal": { routes: { 0: { layoutInstance } } } },
    customizationService: {
      global: {
        "ohif.tours": { $set: [] },
        "workList.columns": { 4: { meta: { $merge: narrowColumn } } },
        "viewportOverlay.topLeft": { $unshift: [whose] },
      },
      mode: {
        viewer: {
          ...additions,
          "measurement.promptSaveReport": { $apply: measurements.keepMeasurementsAfter },
        },
        tmtv: additions,
      },
    },
    measurementTrackingMode: "simplified", // each measurement can be saved, with no prompt
    investigationalUseDialog: { option: "configure", days: 90 },
    maxNumberOfWebWorkers: 3,
    showLoadingIndicator: true,
    strictZSpacingForVolumeViewport: true,
    httpErrorHandler: (error) => error.status === 401 && signIn(),
    defaultDataSourceName: "dicomnode",
    dataSources: [
      {
        namespace: "@ohif/extension-default.dataSourcesModule.dicomweb",
        sourceName: "dicomnode",
        configuration: {
          friendlyName: "dicomnode",
          name: "dicomnode",
          qidoRoot: root,
          wadoRoot: root,
          qidoSupportsIncludeField: true,
          supportsWildcard: true,
          supportsFuzzyMatching: true,
          enableStudyLazyLoad: true,
          imageRendering: "wadors",
          thumbnailRendering: "wadors",
          bulkDataURI: {
            enabled: true,
            transform: (url) => url.replace(/^.*?\/dicom-web/, root), // whatever proxy is between
          },
        },
      },
    ],
  };
};
