"use strict";
// Everything from the node is put in as text nodes, never as markup.

const POINTS = 60;
const VERDICT_CLASSES = { rdma: "good", tcp_fallback: "bad", mixed: "warn", unknown: "warn" };
let history = new Map();

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

const cell = (...children) => element("td", "", ...children);
const number = (text) => element("td", "number", text);
const badge = (text, className) => element("span", `badge ${className}`, text);

function rate(value) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  const step = Math.min(Math.floor(Math.log10(Math.max(value, 1)) / 3), units.length - 1);
  return `${(value / 1000 ** step).toFixed(step ? 1 : 0)} ${units[step]}/s`;
}

function plot(points, classes, ceiling) {
  const svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
  svg.setAttribute("viewBox", `0 -5 ${POINTS - 1} 110`);
  svg.setAttribute("preserveAspectRatio", "none");
  const top = Math.max(ceiling || 0, 1.2 * Math.max(...points.flat()) * !ceiling, 1);
  classes.forEach((className, series) => {
    if (series && !points.some((point) => point[series])) return;
    const line = document.createElementNS(svg.namespaceURI, "polyline");
    const places = points.map((point, index) => `${POINTS - points.length + index},${100 - (100 * point[series]) / top}`);
    line.setAttribute("class", className);
    line.setAttribute("points", places.join(" "));
    svg.append(line);
  });
  return svg;
}

function jobRow(job, remember) {
  const rates = [Math.max(...job.rdma_rates), Math.max(...job.tcp_rates)];
  return element("tr", "",
    cell([job.id, job.user, job.name].join(" ").trim()),
    cell(badge(job.verdict, VERDICT_CLASSES[job.verdict] || "")),
    number((job.is_estimated ? "~" : "") + rate(rates[0])),
    number(rate(rates[1])),
    cell(plot(remember(`job ${job.id}`, rates), ["first", "second"])),
    cell(job.detail));
}

function portRow(port, remember) {
  const states = port.problems.map((problem) => badge(problem, "bad"));
  return element("tr", "",
    cell(port.name),
    cell(`${port.link_layer} ${port.link_rate ? `${port.link_rate / 125e6} Gb/s` : ""}`),
    ...[0, 1].map((direction) => number(port.rates ? rate(port.rates[direction]) : "unknown")),
    cell(port.rates ? plot(remember(`port ${port.name}`, port.rates), ["first", "third"], port.link_rate) : ""),
    cell(port.jobs.join(", ")),
    cell(...(states.length ? states : [badge(port.state, port.state === "active" ? "good" : "")])));
}

function fill(name, rows) {
  document.querySelector(`#${name} tbody`).replaceChildren(...rows);
  document.getElementById(name).hidden = !rows.length;
  document.getElementById(`no-${name}`).hidden = rows.length > 0;
}

function warn(messages) {
  document.getElementById("warnings").replaceChildren(...messages.map((message) => element("li", "", message)));
}

function show(overview) {
  const earlier = history;
  history = new Map();
  const remember = (key, point) => history.set(key, [...(earlier.get(key) || []), point].slice(-POINTS)).get(key);
  const urgency = (job) => (job.verdict === "tcp_fallback" ? 0 : 1);
  document.title = `${overview.node} · ibexporter`;
  document.getElementById("node").textContent = overview.node;
  document.getElementById("simulated").hidden = !overview.simulated;
  warn(overview.warnings);
  fill("jobs", overview.jobs.sort((a, b) => urgency(a) - urgency(b)).map((job) => jobRow(job, remember)));
  fill("ports", overview.ports.map((port) => portRow(port, remember)));
}

async function refresh() {
  try {
    // Against the origin, because fetch refuses a page address that holds a password.
    const address = new URL("overview.json", location.origin + location.pathname);
    if (!document.hidden) show(await (await fetch(address)).json());
  } catch {
    warn(["The exporter does not answer. What follows is out of date."]);
  }
  setTimeout(refresh, 1000);
}

refresh();
