// Ends a directory login that a locked tab has opened in a second one.

import { notifyOtherTabs } from "../lib/session-monitor.js";

notifyOtherTabs();
window.close();
