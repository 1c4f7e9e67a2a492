// Draws the dashboard at /d/UID?var-NAME=VALUE&from=TIME&to=TIME, with Grafana's own variables and interpolation.
import { ThemeContext } from "@grafana/data";
import {
  EmbeddedScene, SceneCanvasText, SceneTimeRange, SceneVariableSet, TextBoxVariable, ConstantVariable,
} from "@grafana/scenes";
import { GlobalStyles } from "@grafana/ui";
import { createRoot } from "react-dom/client";
import { BrowserRouter } from "react-router-dom";
import { lastValueFrom } from "rxjs";
import "uplot/dist/uPlot.min.css";
import { lines, load, Panel, theme } from "./panels.jsx";
import { LabelVariable } from "./source.js";

const ON_TIME_RANGE_CHANGE = 2;
const root = createRoot(document.getElementById("root"));
const address = new URLSearchParams(location.search);

function variable({ type, name, label, query, refresh, multi, includeAll, current }) {
  if (type === "datasource") return new ConstantVariable({ name, label, value: "Prometheus" });
  const chosen = current?.value ?? "";
  const made = type === "textbox"
    ? new TextBoxVariable({ name, label, value: "" })
    : new LabelVariable({ name, label, query, refresh, isMulti: multi, includeAll, options: [], value: chosen, text: chosen });
  const key = `var-${name}`;
  if (address.has(key)) made.urlSync.updateFromUrl({ [key]: multi ? address.getAll(key) : address.get(key) });
  return made;
}

async function draw(dashboard, scene, isDue) {
  const { variables } = scene.state.$variables.state;
  for (const each of variables) {
    if (each instanceof LabelVariable && isDue(each)) await lastValueFrom(each.validateAndUpdate());
  }
  const loaded = await Promise.all(dashboard.panels.map((panel) => load(scene, panel)));
  const timeRange = scene.state.$timeRange.state.value;
  const height = 64 + 38 * Math.max(...dashboard.panels.map(({ gridPos }) => gridPos.y + gridPos.h));
  root.render(
    <BrowserRouter key={timeRange.from.valueOf()}>
      <ThemeContext.Provider value={theme}>
        <GlobalStyles />
        <main data-from={timeRange.from.valueOf()} style={{ height, background: theme.colors.background.canvas }}>
          <header>
            <b>{dashboard.title}</b>
            {variables.slice(1).map((each) => (
              <span key={each.state.name}>{each.state.label}: {each.getValueText?.() ?? each.getValue()}</span>
            ))}
            <mark>Simulated data, from ibexporter demo</mark>
          </header>
          {loaded.map((each) => <Panel key={each.panel.id} {...each} timeRange={timeRange} />)}
        </main>
      </ThemeContext.Provider>
    </BrowserRouter>,
  );
  const graphs = loaded.filter(({ panel }) => panel.type === "timeseries");
  return {
    from: timeRange.from.valueOf(),
    variables: Object.fromEntries(variables.map((each) => [each.state.name, each.getValue()])),
    lines: Object.fromEntries(graphs.map((each) => [each.panel.title, lines(each)])),
  };
}

async function open() {
  const dashboard = await (await fetch(`/dashboards/${location.pathname.split("/").pop()}`)).json();
  const period = { from: address.get("from") ?? dashboard.time.from, to: address.get("to") ?? dashboard.time.to };
  const time = (text) => (/^\d+$/.test(text) ? new Date(Number(text)).toISOString() : text);
  const range = ({ from, to }) => new SceneTimeRange({ from: time(from), to: time(to), timeZone: "utc" });
  const scene = new EmbeddedScene({
    $timeRange: range(period),
    $variables: new SceneVariableSet({ variables: dashboard.templating.list.map(variable) }),
    body: new SceneCanvasText({ text: "" }),
  });
  window.changePeriod = (chosen) => {
    scene.setState({ $timeRange: range(chosen) });
    return draw(dashboard, scene, (each) => each.state.refresh === ON_TIME_RANGE_CHANGE);
  };
  return draw(dashboard, scene, () => true);
}

window.drawn = open();
