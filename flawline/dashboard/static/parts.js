// The Live page's panels for a line of parts: the verdict, the yield, the latest rejects, the Pareto chart and the scores.
import { CHART_CONFIG, buildLayout, escapeHtml, getRemPixels } from "./charts.js";
import { $, createElement, formatNumber, getJson, startPolling } from "./common.js";
import { renderTile } from "./tiles.js";

const TALLY_INTERVAL_MS = 250;
const SCORES_INTERVAL_MS = 1000;
const MAX_PARETO_BARS = 6;
const MARKERS_BY_VERDICT = {
  ok: { color: "#4cd080", symbol: "circle", size: 6 },
  reject: { color: "#ff6b62", symbol: "x", size: 9 },
};

const scoreChart = $("#score-chart");
const renderedKeys = new Map();
let isWholeLot = false;
let hasScoreListener = false;

const getPartUrl = (seq) => `/report?seq=${seq}`;
const getPartName = (part) => part.part_id ?? `frame ${part.frame}`;
const sum = (values) => values.reduce((total, value) => total + value, 0);

/** Call `render(value)` unless it has rendered that value: rebuilding could replace a link during a click. */
function renderIfChanged(render, value) {
  const key = JSON.stringify(value);
  if (renderedKeys.get(render) === key) return;
  renderedKeys.set(render, key);
  render(value);
}

function describeVerdict({ camera, verdict, label, cause }) {
  const reason = cause ?? (verdict === "reject" ? label : null);
  return $("#camera") ? `${camera}: ${reason ?? verdict}` : (reason ?? "");
}

function renderVerdict({ verdict, cameras }) {
  const part = cameras.findLast((camera) => camera.verdict === verdict);
  const title = verdict ?? "no part yet";
  const name = part ? getPartName(part) : "";
  $("#verdict").className = verdict ?? "";
  for (const [element, text] of [[$("#verdict strong"), title], [$("#verdict a"), name]]) {
    element.textContent = text;
    element.style.setProperty("--character-count", text.length);
  }
  if (part) $("#verdict a").href = getPartUrl(part.seq);
  $("#verdict p").textContent = cameras.toSorted((a, b) => a.camera.localeCompare(b.camera)).map(describeVerdict).join(" · ");
}

function renderCounts({ ok = 0, reject = 0, uninspected = 0 }) {
  const total = ok + reject + uninspected;
  // Rounding down keeps a lot with a reject below 100%.
  renderTile("yield", total ? `${formatNumber(Math.floor((1000 * ok) / total) / 10, 1)}%` : "–", `${formatNumber(ok)} ok`);
  renderTile("parts", formatNumber(total), `${formatNumber(reject)} rejected, ${formatNumber(uninspected)} uninspected`);
}

function createRejectLink(reject) {
  const image = createElement("img", { src: `/crops/${reject.defect_seq}.png`, alt: "" });
  const name = createElement("b", {}, getPartName(reject));
  const description = describeVerdict(reject);
  const properties = { href: getPartUrl(reject.seq), title: `${getPartName(reject)} ${description}` };
  return createElement("a", properties, image, name, createElement("span", {}, description));
}

function renderRejects(rejects) {
  $("#rejects div").replaceChildren(...(rejects.length ? rejects.map(createRejectLink) : [createElement("p", {}, "None")]));
}

function renderPareto(countsByLabel) {
  const bars = Object.entries(countsByLabel).sort(([, first], [, second]) => second - first);
  if (bars.length > MAX_PARETO_BARS) {
    const others = bars.splice(MAX_PARETO_BARS - 1);
    bars.push([`${others.length} others`, sum(others.map(([, count]) => count))]);
  }
  const counts = bars.map(([, count]) => count);
  const rows = bars.map(([label, count], index) => {
    const cumulativePercent = (100 * sum(counts.slice(0, index + 1))) / sum(counts);
    const cells = [label, formatNumber(count), `${formatNumber(cumulativePercent)}%`];
    const style = `--bar-width: ${(100 * count) / Math.max(...counts)}%`;
    return createElement("tr", { style }, ...cells.map((text) => createElement("td", {}, text)));
  });
  $("#pareto tbody").replaceChildren(...rows);
}

async function refreshTally() {
  if (document.body.classList.contains("offline")) return;
  const { verdict, tally } = await getJson("/api/parts");
  renderIfChanged(renderVerdict, { verdict, cameras: tally.current_part });
  renderIfChanged(renderCounts, tally.counts);
  renderIfChanged(renderRejects, tally.latest_rejects);
  renderIfChanged(renderPareto, tally.reject_counts_by_label);
}

function buildScoreTrace(points, verdict) {
  const selected = points.filter((point) => point.verdict === verdict);
  return {
    name: verdict,
    mode: "markers",
    marker: { ...MARKERS_BY_VERDICT[verdict] },
    x: selected.map(({ timeS }) => new Date(1000 * timeS)),
    y: selected.map(({ score }) => score),
    text: selected.map(({ partId }) => escapeHtml(partId ?? "")),
    customdata: selected.map(({ seq }) => seq),
    hovertemplate: "%{text} %{y:+.2f}<extra></extra>",
  };
}

function renderScores(rows) {
  const rem = getRemPixels();
  const points = rows.map(([seq, timeS, score, verdict, partId]) => ({ seq, timeS, score, verdict, partId }));
  const scores = points.map(({ score }) => score ?? 0);
  const range = [1.15 * Math.min(-1, ...scores), 1.15 * Math.max(1, ...scores)];
  const label = { text: "threshold", textposition: "start", font: { color: "#ffc13d", size: 0.8 * rem } };
  const threshold = { type: "line", xref: "paper", x0: 0, x1: 1, y0: 0, y1: 0, line: { color: "#ffc13d" }, label };
  const layout = buildLayout(
    { type: "date", fixedrange: true, tickformat: "%H:%M:%S", nticks: 4, visible: points.length > 0 },
    { range, fixedrange: true },
    { showlegend: false, shapes: [threshold], margin: { l: 2 * rem, r: rem / 2, t: rem / 4, b: 1.6 * rem } },
  );
  const traces = Object.keys(MARKERS_BY_VERDICT).map((verdict) => buildScoreTrace(points, verdict));
  Plotly.react(scoreChart, traces, layout, CHART_CONFIG);
  if (hasScoreListener) return;
  hasScoreListener = true;
  scoreChart.on("plotly_click", ({ points: [point] }) => (location.href = getPartUrl(point.customdata)));
}

async function refreshScores() {
  if (document.body.classList.contains("offline")) return;
  const requestedWholeLot = isWholeLot;
  const rows = await getJson("/api/scores", { whole_lot: isWholeLot });
  if (requestedWholeLot === isWholeLot) renderIfChanged(renderScores, rows);
}

document.addEventListener("status", ({ detail: { skipped_reject_count: skippedCount } }) => {
  $("#archive-notice").hidden = !skippedCount;
  $("#archive-notice b").textContent = `Not in the image archive: ${formatNumber(skippedCount ?? 0)} since the start`;
});
$("#whole-lot").onclick = () => {
  isWholeLot = !isWholeLot;
  $("#whole-lot").ariaPressed = isWholeLot;
  refreshScores().catch(() => {});
};
startPolling(TALLY_INTERVAL_MS, refreshTally);
startPolling(SCORES_INTERVAL_MS, refreshScores);
