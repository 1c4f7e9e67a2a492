// Everything from the node is put in as text, never as markup. Rows are kept from one refresh to the next, and only
// what has changed is touched, so that a selection stays.

import { History, draw } from "./plots.js";
import { clock, duration, percent, rate, size } from "./words.js";

const STALE_SECONDS = 5;
const PATIENCE_MS = 4000;
const QUIET_SECONDS = 10;
const VERDICTS = {
  rdma: ["On RDMA", "good"],
  tcp_fallback: ["Fallen back to TCP", "bad"],
  mixed: ["RDMA and heavy TCP", "warn"],
  tcp_by_design: ["On TCP, as expected", ""],
  local_only: ["On this node alone", ""],
  idle: ["Too little traffic to judge", ""],
  unknown: ["Cannot be judged", "warn"],
};

const history = new History();
let latest = null;
let answeredAt = Date.now();

// A part is a text, or a text and its badge's colour.
function setParts(row, parts) {
  for (const [name, part] of Object.entries(parts)) {
    const element = row.querySelector(`[data-part="${name}"]`);
    const [text, colour] = Array.isArray(part) ? part : [part];
    if (element.textContent !== text) element.textContent = text;
    if (colour !== undefined) element.className = `badge ${colour}`;
  }
}

function fill(name, items, keyOf, update) {
  const list = document.getElementById(name);
  const keys = new Set(items.map(keyOf));
  for (const row of [...list.children].filter((row) => !keys.has(row.dataset.key))) {
    row.querySelector(".plot")?.plot?.destroy();
    row.remove();
  }
  const rows = new Map([...list.children].map((row) => [row.dataset.key, row]));
  let previous = null;
  for (const item of items) {
    let row = rows.get(keyOf(item));
    if (!row) {
      row = document.getElementById(`${name}-row`).content.firstElementChild.cloneNode(true);
      row.dataset.key = keyOf(item);
      list.insertBefore(row, previous ? previous.nextSibling : list.firstChild);
    }
    update(row, item);
    previous = row;
  }
  document.getElementById(`no-${name}`).hidden = items.length > 0;
}

const identity = (job) => ({ id: job.id, who: [job.name, job.user].filter(Boolean).join(", "), verdict: VERDICTS[job.verdict] });
const details = (job) => [job.detail, ...job.findings].filter(Boolean).join(", ").replaceAll("_", " ");

function jobParts(job, live) {
  const [own, possible] = [job.rdma_rates, job.possible_rates].map((rates) => Math.max(...rates));
  const use = job.use === null ? "" : `${percent(job.use)} of its link`;
  return {
    ...identity(job),
    detail: details(job),
    rdma: live(possible && !own ? "shared" : (job.is_estimated ? "~" : "") + rate(own)),
    use: live(possible > own / 100 ? `up to ${rate(own + possible)}` : use),
    tcp: live(rate(Math.max(...job.tcp_rates))),
    quiet: job.quiet_seconds >= QUIET_SECONDS ? live(`quiet for ${duration(job.quiet_seconds)}`) : "",
  };
}

function portParts(port, live) {
  const amount = (direction) => live(port.rates ? rate(port.rates[direction]) : "unknown");
  const use = (direction) => (port.rates && port.capacity ? live(percent(port.rates[direction] / port.capacity)) : "");
  return {
    name: port.name,
    state: port.is_sick ? [port.state === "active" ? "sick" : port.state, "bad"] : [port.state, port.state === "active" ? "good" : ""],
    link: `${port.link_layer} ${port.link_rate ? `${port.link_rate / 125e6} Gb/s` : ""}`,
    users: port.users.join(", ") || "no job",
    lanes: port.lanes.map(([lane, share]) => `${lane}: ${percent(share)}`).join(", "),
    sent: amount(0),
    sentUse: use(0),
    received: amount(1),
    receivedUse: use(1),
  };
}

function endedParts(job, now) {
  const time = `ran ${duration(job.seconds)}, and ended ${duration(Math.max(0, now - job.ended_at))} ago`;
  return { ...identity(job), detail: details(job), rdma: size(job.rdma_bytes), tcp: size(job.tcp_bytes), time };
}

function warning(silence, age) {
  const state = latest ? ` What follows is from ${clock(latest.time)}.` : "";
  if (silence > STALE_SECONDS) return `The exporter has not answered for ${duration(silence)}.${state}`;
  return age > STALE_SECONDS ? `The exporter answers, but has taken no sample for ${duration(age)}.${state}` : "";
}

function render() {
  const silence = (Date.now() - answeredAt) / 1000;
  const age = silence + (latest?.age ?? 0);
  const banner = document.getElementById("stale");
  banner.textContent = warning(silence, age);
  banner.hidden = !banner.textContent;
  document.body.classList.toggle("is-stale", !banner.hidden);
  if (!latest) return;

  const now = latest.time + age;
  const live = (text) => (banner.hidden ? text : "–");
  document.title = `${banner.hidden ? "" : "Out of date: "}${latest.node} · ibexporter`;
  if (document.getElementById("node").textContent !== latest.node) document.getElementById("node").textContent = latest.node;
  document.getElementById("simulated").hidden = !latest.simulated;
  document.querySelector("main").hidden = false;
  history.forgetBefore(now);
  fill("notices", latest.notices, (notice) => notice.code, (row, { severity, actor, ...parts }) => {
    row.dataset.severity = severity;
    setParts(row, { ...parts, fix: parts.fix.replaceAll("`", ""), subjects: `${parts.subjects}:`, actor: `For the ${actor}:` });
  });
  document.getElementById("no-notices").hidden ||= !banner.hidden;
  fill("jobs", latest.jobs, (job) => job.id, (row, job) => setParts(row, jobParts(job, live)));
  fill("ports", latest.ports, (port) => port.name, (row, port) => setParts(row, portParts(port, live)));
  fill("ended", latest.ended, (job) => job.id, (row, job) => setParts(row, endedParts(job, now)));

  const capacities = new Map(latest.ports.map((port) => [port.name, port.capacity]));
  for (const [kind, colours] of [["job", ["good", "bad"]], ["port", ["good", "blue"]]]) {
    for (const row of document.getElementById(`${kind}s`).children) {
      const top = kind === "port" && capacities.get(row.dataset.key);
      draw(row.querySelector(".plot"), history.columns(`${kind} ${row.dataset.key}`), colours, now, top);
    }
  }
}

async function get(path) {
  // Against the origin, because fetch refuses a page address that holds a password.
  const address = new URL(path, location.origin + location.pathname);
  return (await fetch(address, { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
}

async function refresh() {
  const [overview, plots] = await Promise.all([get("overview.json"), get(`plots.json?after=${history.last}`)]);
  history.add(plots);
  [latest, answeredAt] = [overview, Date.now()];
}

async function keepFresh() {
  if (!document.hidden) await refresh().then(render, () => {});
  setTimeout(keepFresh, 1000);
}

// The clipboard's own interface needs HTTPS, which most nodes do not have.
document.getElementById("notices").addEventListener("click", ({ target }) => {
  if (!target.matches("button")) return;
  getSelection().selectAllChildren(target.closest("li").querySelector(".words"));
  document.execCommand("copy");
});
// This does not wait for a request, which may hang.
setInterval(() => Date.now() - answeredAt > 2000 && render(), 1000);
document.addEventListener("visibilitychange", render);
keepFresh();
