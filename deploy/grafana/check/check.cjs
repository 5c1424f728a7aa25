// Checks dashboards against the types that Grafana generates from its schema: check.cjs FILE...
// Each becomes a TypeScript literal, so that the compiler also refuses keys that it does not know.
"use strict";
const fs = require("fs");
const path = require("path");
const ts = require("typescript");

const composable = "@grafana/schema/dist/esm/raw/composable";
const prelude = `
import * as schema from "@grafana/schema";
import * as timeseries from "${composable}/timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen";

// JSON has the values of an enum, and not its members.
type Json<T> = T extends string ? \`\${T}\` : T extends object ? {[K in keyof T]: Json<T[K]>} : T;

// Grafana's package leaves a data source's own keys open. These two are those of Prometheus.
type Query = schema.DataQuery & {expr: string, legendFormat: string};

// The only kind of panel in use. The general type would take any options.
type Panel = Omit<schema.Panel, "type" | "options" | "fieldConfig" | "targets"> & {
  type: "timeseries",
  options: timeseries.Options,
  fieldConfig: Omit<schema.FieldConfigSource, "defaults"> & {
    defaults: Omit<schema.FieldConfig, "custom"> & {custom?: timeseries.FieldConfig},
  },
  targets: Query[],
};
type Dashboard = Json<Omit<schema.Dashboard, "panels"> & {panels: Panel[]}>;
`;

// The sources exist only in memory, but beside node_modules, so that their imports resolve.
const sources = new Map();
for (const file of process.argv.slice(2)) {
  const text = fs.readFileSync(file, "utf8");
  JSON.parse(text); // TypeScript takes more than JSON does.
  sources.set(path.join(process.env.NODE_PATH, "..", `dashboard${sources.size}.ts`),
              {file, text: `const dashboard: Dashboard = ${text};${prelude}`});
}

const options = {
  strict: true,
  skipLibCheck: true,
  types: [],
  lib: ["lib.es5.d.ts"],
  module: ts.ModuleKind.ESNext,
  moduleResolution: ts.ModuleResolutionKind.Bundler,
};
const host = ts.createCompilerHost(options);
host.readFile = (name) => sources.get(name)?.text ?? ts.sys.readFile(name);

const findings = ts.getPreEmitDiagnostics(ts.createProgram([...sources.keys()], options, host));
for (const {file, start, messageText} of findings) {
  const name = sources.get(file?.fileName)?.file ?? file?.fileName;
  const line = file?.getLineAndCharacterOfPosition(start).line + 1;
  console.error(`${name}:${line}: ${ts.flattenDiagnosticMessageText(messageText, " ")}`);
}
process.exit(findings.length === 0 && sources.size > 0 ? 0 : 1);
