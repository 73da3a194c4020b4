// Runs `tsc --checkJs`, and fails on each diagnostic outside the files in unchecked-scripts.json.
// tsc itself checks every file that a checked file imports, whatever `exclude` says.

import { spawnSync } from "node:child_process";

import uncheckedScripts from "./unchecked-scripts.json" with { type: "json" };

// Codes below 2000 are syntax errors, after which tsc checks no types in any file.
const TYPE_ERROR = /^(?<path>.+?)\(\d+,\d+\): error TS(?!1\d{3}:)/;

for (const project of ["tsconfig.json", "tsconfig.node.json"]) {
  const options = ["--project", project, "--pretty", "false"];
  const { stdout, stderr, status, error } = spawnSync("node_modules/.bin/tsc", options, {
    encoding: "utf8",
    maxBuffer: Infinity,
  });
  if (error) throw error;
  if (status !== 0 && !stdout) throw new Error(`tsc exited with status ${status}: ${stderr}`);
  for (const diagnostic of stdout.split(/\n(?=\S)/).filter(Boolean)) {
    if (uncheckedScripts.includes(TYPE_ERROR.exec(diagnostic)?.groups?.path ?? "")) continue;
    console.error(diagnostic.trimEnd());
    process.exitCode = 1;
  }
}
