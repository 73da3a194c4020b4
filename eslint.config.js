import js from "@eslint/js";
import { defineConfig, globalIgnores } from "eslint/config";
import globals from "globals";

import uncheckedScripts from "./.ci/unchecked-scripts.json" with { type: "json" };

const NODE_SCRIPTS = [".ci/**", "tests/**", "eslint.config.js"];

export default defineConfig(
  globalIgnores([".venv/", "build/", "dist/", ...uncheckedScripts]),
  js.configs.recommended,
  { ignores: NODE_SCRIPTS, languageOptions: { globals: globals.browser } },
  { files: NODE_SCRIPTS, languageOptions: { globals: globals.node } },
);
