// Signs the browser in, and keeps the page that the address names on the screen.

import { session } from "./lib/api.js";
import { button, fill, h, state } from "./lib/dom.js";
import { complain } from "./lib/notices.js";
import { currentRoute, go, onRoute } from "./lib/route.js";
import { buildLoginUrl, formatUserName, hasDirectoryLogin, SessionMonitor } from "./lib/session-monitor.js";
import { bind, showShortcuts } from "./lib/shortcuts.js";
import { assignTab, hasSessionExpired, resetStaleEntry } from "./lib/tab-owner.js";
import { adminPage } from "./pages/admin.js";
import { createCasesPage } from "./pages/cases.js";
import { createDetectionsPage } from "./pages/detections.js";
import { createLaunchPage } from "./pages/launch.js";
import { createReviewPage } from "./pages/review.js";
import { signInPage } from "./pages/sign-in.js";
import { studiesPage } from "./pages/studies.js";
import { acceptFiles } from "./pages/upload.js";
import { studyPage } from "./reading/page.js";

const main = document.getElementById("page");
const menu = document.getElementById("menu");
let shown = null; // { path, page, ending }
let isLaunch = location.search === "?launch";
const monitor = new SessionMonitor(onUserChange);

/** A page is `{ element, update(query)?, focus()? }`. Its `signal` ends all that it has started. */
function open(path, signal) {
  const [, name, uid] = path.split("/");
  if (!name) return studiesPage(signal);
  if (name === "study" && uid) return studyPage(decodeURIComponent(uid), signal);
  if (name === "open") return createLaunchPage(signal);
  if (name === "cases") return createCasesPage(signal);
  if (name === "review") return createReviewPage(signal);
  if (name === "detections") return createDetectionsPage(signal);
  if (name === "admin") return adminPage(signal);
  return { element: state("There is no such page", h("a", { href: "#/" }, "Show the studies")) };
}

function show(path, make) {
  shown?.ending.abort();
  const ending = new AbortController();
  fill(menu, session.caller && menuItems(path, ending.signal));
  shown = { path, ending, page: make(ending.signal) };
  fill(main, shown.page.element);
  shown.page.focus?.();
}

function menuItems(path, signal) {
  const link = (to, text) => h("a", { href: `#${to}`, ariaCurrent: to === path && "page" }, text);
  bind(signal, "Everywhere", [
    ["/", "Find a study", () => (path === "/" ? shown.page.focus() : go("/"))],
    ["?", "Show these shortcuts", showShortcuts],
  ]);
  return [
    link("/", "Studies"),
    link("/cases", "Cases"),
    session.isAdministrator && link("/review", "Review"),
    session.isAdministrator && link("/detections", "Detections"),
    session.isAdministrator && link("/admin", "Administration"),
    h("span.gap"),
    session.isAdministrator && acceptFiles(signal),
    button("Shortcuts", showShortcuts, { key: "?" }),
    h("span.user-name", { title: `Signed in as ${session.caller.name}` }, formatUserName(session.caller)),
    button("Sign out", () => monitor.signOut().catch(complain)),
  ];
}

async function askToSignIn(cause = hasSessionExpired() ? "the session has ended" : "") {
  const hasDirectory = await hasDirectoryLogin();
  if (session.caller) return;
  if (isLaunch && hasDirectory) return location.replace(buildLoginUrl(`/${location.hash}`));
  show(null, () => signInPage(cause, monitor, hasDirectory));
}

function onUserChange(user) {
  session.caller = null;
  if (!assignTab(user, "/")) return shown?.ending.abort();
  session.caller = user;
  if (user) isLaunch = false;
  if (shown) shown.path = null; // the role may be another
  follow();
}

async function followSignInLink() {
  const [token, route = "/"] = location.hash.slice("#token=".length).split("&route=");
  history.replaceState(null, "", `#${route}`);
  try {
    await monitor.signIn(decodeURIComponent(token));
    follow();
  } catch (error) {
    if (session.caller) complain(error);
    else askToSignIn(error.message);
  }
}

function follow() {
  if (location.hash.startsWith("#token=")) return followSignInLink();
  resetStaleEntry("#/");
  if (!session.caller) return askToSignIn();
  const { path, query } = currentRoute();
  if (path !== shown?.path) show(path, (signal) => open(path, signal));
  shown.page.update?.(query);
}

session.onEnd = () => monitor.endSession();
onRoute(follow);
if (isLaunch) history.replaceState(null, "", `/${location.hash}`);
if (location.hash.startsWith("#token=")) follow();
else monitor.checkSession();
