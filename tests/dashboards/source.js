// Stands in for Grafana's Prometheus data source: the variables' choices, and replies as data frames.
import { createDataFrame } from "@grafana/data";
import { MultiValueVariable, sceneGraph } from "@grafana/scenes";
import { from } from "rxjs";

// In seconds. The window spans two readings of the slow counters, which would otherwise come out as spikes.
const STEP = 2, RATE_INTERVAL = 32, MOST_POINTS = 600;

async function ask(path, parameters, method = "POST") {
  const url = `${window.prometheus}/api/v1/${path}`, body = new URLSearchParams(parameters);
  const reply = await (await (method === "GET" ? fetch(`${url}?${body}`) : fetch(url, { method, body }))).json();
  if (reply.status !== "success") throw new Error(`${reply.error}: ${parameters.query}`);
  return reply.data;
}

function period(scene) {
  const range = sceneGraph.getTimeRange(scene).state.value;
  return { start: range.from.valueOf() / 1000, end: range.to.valueOf() / 1000 };
}

function fill(scene, query) {
  const escape = (value) => value.replace(/[.*+?^$()[\]{}|]/g, "\\\\$&");
  return sceneGraph.interpolate(scene, query, {}, (value) =>
    Array.isArray(value) ? `(${value.map(escape).join("|")})` : value,
  );
}

export class LabelVariable extends MultiValueVariable {
  getValueOptions() {
    const [, selector, label] = fill(this, this.state.query).match(/^label_values\((.*), (\w+)\)$/);
    const values = ask(`label/${label}/values`, { "match[]": selector, ...period(this) }, "GET");
    return from(values.then((found) => found.map((value) => ({ value, label: value }))));
  }
}

function asTable(refId, rows, valueName) {
  const labels = [...new Set(rows.flatMap((row) => Object.keys(row.metric)))].sort();
  const fields = [
    { name: "Time", type: "time", values: rows.map((row) => row.value[0] * 1000) },
    ...labels.map((name) => ({ name, type: "string", values: rows.map((row) => row.metric[name] ?? "") })),
    { name: valueName, type: "number", values: rows.map((row) => Number(row.value[1])) },
  ];
  return createDataFrame({ refId, fields });
}

function asSeries(target, row, step) {
  const points = row.values ?? [row.value];
  const displayNameFromDS = target.legendFormat?.replace(/{{(\w+)}}/g, (_, label) => row.metric[label] ?? "");
  const values = points.map(([, value]) => Number(value));
  const fields = [
    { name: "Time", type: "time", values: points.map(([at]) => at * 1000), config: { interval: step * 1000 } },
    { name: "Value", type: "number", values, labels: row.metric, config: { displayNameFromDS } },
  ];
  return createDataFrame({ refId: target.refId, fields });
}

export async function frames(scene, targets) {
  const { start, end } = period(scene);
  const step = Math.max(STEP, Math.ceil((end - start) / MOST_POINTS));
  const answers = targets.map(async (target) => {
    const query = fill(scene, target.expr
      .replaceAll("$__range", `${Math.round(end - start)}s`)
      .replaceAll("$__rate_interval", `${Math.max(RATE_INTERVAL, step + STEP)}s`));
    const { result } = await (target.instant
      ? ask("query", { query, time: end })
      : ask("query_range", { query, start: Math.floor(start / step) * step, end, step }));
    if (target.format !== "table") return result.map((row) => asSeries(target, row, step));
    return [asTable(target.refId, result, targets.length > 1 ? `Value #${target.refId}` : "Value")];
  });
  return (await Promise.all(answers)).flat();
}
