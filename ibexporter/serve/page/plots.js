// The last five minutes of each job and port, on the node's own clock.

import { clock, rate } from "./words.js";

const SECONDS = 300;
// Where a sample came this much later than was planned, the line breaks.
const LATE_SECONDS = 1.5;
const HEIGHT = 66;

const colour = (name) => () => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const axis = { stroke: colour("muted"), font: "11px system-ui", ticks: { show: false }, gap: 3, grid: { stroke: colour("line"), width: 1 } };

export class History {
  last = 0;
  #series = new Map();

  add({ last, times, spans, series }) {
    this.last = last;
    for (const [name, [first, second]] of Object.entries(series)) {
      const points = this.#series.get(name) ?? this.#series.set(name, []).get(name);
      times.forEach((time, at) => {
        const before = points.at(-1)?.[0] ?? -Infinity;
        if (time <= before) return;
        if (points.length && time - before > spans[at] + LATE_SECONDS) points.push([before + 1, null, null]);
        points.push([time, first[at], second[at]]);
      });
    }
  }

  forgetBefore(now) {
    for (const [name, points] of this.#series) {
      const kept = points.filter(([time]) => time >= now - SECONDS && time <= now + SECONDS);
      if (kept.length) this.#series.set(name, kept);
      else this.#series.delete(name);
    }
  }

  columns(name) {
    return [0, 1, 2].map((column) => (this.#series.get(name) ?? []).map((point) => point[column]));
  }
}

// A round number at or above the value.
function ceiling(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(value, 1000)));
  return unit * [1, 2, 5, 10].find((step) => step * unit >= value);
}

function create(cell, colours) {
  const options = {
    width: cell.clientWidth,
    height: HEIGHT,
    padding: [7, 16, 0, 0],
    legend: { show: false },
    cursor: { show: false },
    scales: { x: { time: false }, y: { auto: false } },
    axes: [
      { ...axis, size: 18, incrs: [60, 120], space: 40, values: (_, times) => times.map((time) => clock(time).slice(0, 5)) },
      { ...axis, size: 66, splits: (_, __, least, most) => [least, most], values: (_, [, most]) => ["", rate(most).replace(".0", "")] },
    ],
    series: [{}, ...colours.map((name, at) => ({ stroke: colour(name), width: 1.5, dash: at ? [4, 3] : [], points: { show: false } }))],
  };
  return new uPlot(options, [[], [], []], cell);
}

// `top` is the link's rate. Without one, the scale follows the data.
export function draw(cell, columns, colours, now, top) {
  const { bottom, top: above } = cell.getBoundingClientRect();
  // A node can have hundreds of rows, and only those near the screen are worth drawing.
  if (bottom < -innerHeight || above > 2 * innerHeight) return;
  const plot = (cell.plot ??= create(cell, colours));
  plot.batch(() => {
    if (plot.width !== cell.clientWidth) plot.setSize({ width: cell.clientWidth, height: HEIGHT });
    plot.setData(columns, false);
    plot.setScale("x", { min: now - SECONDS, max: now });
    plot.setScale("y", { min: 0, max: top || ceiling(Math.max(0, ...columns[1], ...columns[2])) });
  });
}
