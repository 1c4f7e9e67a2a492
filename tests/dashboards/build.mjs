// Bundles page.jsx. The modules that are left empty are for editors and for Grafana's server.
import { build } from "esbuild";
import { writeFileSync } from "node:fs";

writeFileSync("empty.cjs", "");
await build({
  entryPoints: ["page.jsx"],
  outfile: "site/page.js",
  bundle: true,
  minify: true,
  jsx: "automatic",
  logLevel: "error",
  alias: { "monaco-editor": "./empty.cjs", "@grafana/plugin-compat/datasources": "./empty.cjs" },
  define: { "process.env.NODE_ENV": '"production"', global: "window" },
});
