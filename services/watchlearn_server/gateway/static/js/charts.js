// Line charts with confidence bands. Plotly is loaded lazily, on the first draw.

import { h } from "./dom.js";

// Okabe and Ito's colours, as in the reports.
const COLOURS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#777777"];
const DASHES = ["solid", "dash", "dot", "dashdot"];
let plotlyPromise;

function loadPlotly() {
  plotlyPromise ??= new Promise((resolve, reject) => {
    const onerror = () => {
      plotlyPromise = null;
      reject(Object.assign(new Error("the charts could not be loaded"), { isUnavailable: true }));
    };
    document.head.append(h("script", { src: "static/plotly.js", onload: () => resolve(window.Plotly), onerror }));
  });
  return plotlyPromise;
}

/** Plotly interprets HTML tags and template syntax in labels. */
const escapeLabel = (text) => text.replace(/[&<>%$]/g, (character) => `&#${character.charCodeAt(0)};`);

function buildTraces([name, { x, mean, low, high, seeds, visible }], i) {
  const color = COLOURS[i % COLOURS.length];
  const bandIndices = x.map((_, j) => j).filter((j) => low?.[j] != null);
  const outline = [...bandIndices.map((j) => [x[j], high[j]]), ...bandIndices.toReversed().map((j) => [x[j], low[j]])];
  const band = { x: outline.map((p) => p[0]), y: outline.map((p) => p[1]), fill: "toself", fillcolor: `${color}2e` };
  return [
    { ...band, visible, mode: "none", hoverinfo: "skip", showlegend: false, legendgroup: String(i), uid: `band${i}` },
    {
      x,
      y: mean,
      visible,
      name: escapeLabel(name),
      uid: `mean${i}`,
      legendgroup: String(i),
      customdata: seeds,
      mode: x.length < 10 ? "lines+markers" : "lines",
      line: { color, width: 2, dash: DASHES[Math.floor(i / COLOURS.length) % DASHES.length] },
      hovertemplate: seeds ? "%{y:.4~r} (%{customdata} seeds)" : "%{y:.4~r}",
    },
  ];
}

const collectValues = (curves, ...keys) => curves.flatMap(([, curve]) => keys.flatMap((key) => curve[key] ?? [])).filter((value) => value != null);
const getExtent = (values) => values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [Infinity, -Infinity]);

function addMargin([low, high], fraction) {
  const margin = fraction * (high - low || Math.abs(high) || 1);
  return [low - margin, high + margin];
}

/** Covers `includedValues`, the means, and their intervals up to a limit, because intervals over few seeds are very wide. */
function computeYRange(curves, includedValues) {
  const means = [...collectValues(curves, "mean"), ...includedValues.filter((value) => typeof value === "number")];
  const [lowLimit, highLimit] = addMargin(getExtent(means), 0.2);
  const [lowest, highest] = getExtent([...means, ...collectValues(curves, "low", "high")]);
  return addMargin([Math.max(lowest, lowLimit), Math.min(highest, highLimit)], 0.04);
}

export function createChart(page) {
  const element = h(".chart", { role: "img" });
  page.signal.addEventListener("abort", () => window.Plotly?.purge(element));

  /** `curves` is a list of [name, curve]. `referenceY` draws a dotted horizontal line. */
  async function draw(curves, { x, y, referenceY, range, startsAtZero }) {
    const state = JSON.stringify([curves, x, y]);
    const library = await loadPlotly();
    if (page.signal.aborted || !element.isConnected || element.renderedState === state) return;
    element.renderedState = state;
    element.ariaLabel = `${y} by ${x.toLowerCase()}, for ${curves.map(([name]) => name).join(", ")}`;
    const style = getComputedStyle(element);
    const buildAxis = (text) => ({ title: { text: escapeLabel(text) }, gridcolor: "#8882", zeroline: false, automargin: true });
    const line = { color: "#888", width: 1, dash: "dot" };
    // Both ranges are always explicit: once Plotly has had one, it does not go back to `autorange`.
    const layout = {
      xaxis: { ...buildAxis(x), showgrid: false, tickformat: ",", range: range?.x ?? addMargin(getExtent(collectValues(curves, "x")), 0.02) },
      yaxis: { ...buildAxis(y), range: range?.y ?? computeYRange(curves, [referenceY, startsAtZero && 0]) },
      shapes: typeof referenceY === "number" ? [{ type: "line", xref: "paper", x0: 0, x1: 1, y0: referenceY, y1: referenceY, line }] : [],
      font: { family: style.fontFamily, color: style.color, size: 12 },
      hoverlabel: { bgcolor: getComputedStyle(document.body).backgroundColor, namelength: -1 },
      legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom" },
      margin: { l: 10, r: 20, t: 10, b: 10 },
      paper_bgcolor: "#0000",
      plot_bgcolor: "#0000",
      hovermode: "x unified",
      showlegend: true,
      uirevision: true,
    };
    await library.react(element, curves.flatMap(buildTraces), layout, { responsive: true, displayModeBar: false, doubleClick: "autosize" });
  }
  return { element, draw };
}
