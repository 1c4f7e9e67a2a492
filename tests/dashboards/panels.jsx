// Stands in for Grafana's three panel plugins, with the components, transformations and field settings that they use.
import {
  applyFieldOverrides, cacheFieldDisplayNames, createTheme, FieldConfigOptionsRegistry, formattedValueToString, getFieldDisplayName,
  getFieldDisplayValues, standardTransformers, standardTransformersRegistry, transformDataFrame,
} from "@grafana/data";
import { sceneGraph } from "@grafana/scenes";
import { BigValue, PanelChrome, TimeSeries } from "@grafana/ui";
import { TableNG } from "@grafana/ui/unstable";
import { lastValueFrom } from "rxjs";
import { frames } from "./source.js";

export const theme = createTheme({ colors: { mode: "dark" } });
const transformers = new Map(Object.values(standardTransformers).map((each) => [each.id, each]));
standardTransformersRegistry.setInit(() =>
  [...transformers].map(([id, each]) => ({ id, name: id, transformation: () => each })),
);

const STANDARD = "unit min max decimals displayName noValue links mappings thresholds color".split(" ");
const CUSTOM = `width minWidth align cellOptions wrapText hideFrom.viz filterable
  drawStyle lineWidth lineStyle fillOpacity showPoints stacking axisSoftMax`.split(/\s+/);
const setting = (id, path) => ({
  id, name: id, path, isCustom: id !== path, process: (value) => structuredClone(value), shouldApply: () => true,
});
const forValues = (item) => ({ ...item, shouldApply: (field) => field.type !== "time" });
const fieldConfigRegistry = new FieldConfigOptionsRegistry(() =>
  [...STANDARD.map((id) => setting(id, id)), ...CUSTOM.map((id) => setting(`custom.${id}`, id))].map(forValues),
);

export async function load(scene, panel) {
  const steps = panel.transformations ?? [];
  for (const { id } of steps) standardTransformersRegistry.get(id); // an unknown one would be skipped in silence
  const data = await lastValueFrom(transformDataFrame(steps, await frames(scene, panel.targets)));
  const { defaults, overrides = [] } = panel.fieldConfig;
  const custom = { drawStyle: "line", lineWidth: 1, ...defaults.custom };
  const replaceVariables = (text, scoped, format) => sceneGraph.interpolate(scene, text, scoped, format);
  const fieldConfig = { defaults: { ...defaults, custom }, overrides };
  const common = { fieldConfig, replaceVariables, theme, timeZone: "utc" };
  const shown = applyFieldOverrides({ data, fieldConfigRegistry, ...common });
  cacheFieldDisplayNames(shown);
  const { reduceOptions } = panel.options;
  const values = reduceOptions && getFieldDisplayValues({ data: shown, reduceOptions, ...common });
  return { panel, data: shown, values };
}

// A canvas has no text, so each line's points are given as its tooltip would show them.
export function lines({ data }) {
  return data.map((frame) => [
    getFieldDisplayName(frame.fields[1], frame, data),
    frame.fields[1].values.map((value) => formattedValueToString(frame.fields[1].display(value))),
  ]);
}

function Body({ panel, data, values, timeRange, width, height }) {
  const size = { width, height };
  if (values) {
    const look = { colorMode: panel.options.colorMode, graphMode: "none", textMode: "value", justifyMode: "auto" };
    return values.map(({ display }, key) => (
      <div key={key} data-colour={display.color}><BigValue value={display} theme={theme} {...look} {...size} /></div>
    ));
  }
  if (!data.some((frame) => frame.length)) {
    return <div className="empty" style={size}>{panel.fieldConfig.defaults.noValue}</div>;
  }
  if (panel.type === "table") {
    if (data.length > 1) throw new Error(`the queries of "${panel.title}" were not joined`);
    return <TableNG data={data[0]} cellHeight="sm" enableVirtualization={false} {...size} />;
  }
  const legend = { calcs: [], ...panel.options.legend, displayMode: "list" };
  return <TimeSeries frames={data} timeRange={timeRange} timeZone="utc" legend={legend} {...size} />;
}

// Grafana's grid: 24 columns, rows of 30 px, and gaps of 8 px.
export function Panel(props) {
  const { x, y, w, h } = props.panel.gridPos, column = (window.innerWidth - 32 + 8) / 24;
  return (
    <div data-panel={props.panel.title} style={{ position: "absolute", left: 16 + x * column, top: 56 + y * 38 }}>
      <PanelChrome title={props.panel.title} description={props.panel.description} width={w * column - 8} height={h * 38 - 8}>
        {(width, height) => <div className="body"><Body {...props} width={width} height={height} /></div>}
      </PanelChrome>
    </div>
  );
}
