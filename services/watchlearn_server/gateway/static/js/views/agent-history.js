// A named agent's live statistics: executed returns, trust, interventions and missed deadlines.

import { get, url } from "../api.js";
import { createChart } from "../charts.js";
import { h, renderIfChanged } from "../dom.js";
import { card, emptyState, formatNumber, statGrid } from "../widgets.js";

const RECENT_ENTRY_COUNT = 100; // The service drops some older entries, so a total over all would be too low.
const getMissedDeadlines = (entry) => entry.missed_deadlines ?? 0;
const sumBy = (entries, getValue) => entries.reduce((total, entry) => total + getValue(entry), 0);

function renderRecentStats(history) {
  const withStepCounts = history.map((entry, index) => ({ ...entry, stepCount: Math.max(entry.steps - (history[index - 1]?.steps ?? 0), 0) }));
  const recent = withStepCounts.slice(-RECENT_ENTRY_COUNT);
  const [stepCount, episodeCount] = [sumBy(recent, (entry) => entry.stepCount), sumBy(recent, (entry) => entry.episodes)];
  if (!stepCount) return null;
  const interventionRate = sumBy(recent, (entry) => entry.intervention_rate * entry.stepCount) / stepCount;
  return [
    h("h2", `In the last ${formatNumber(stepCount)} steps`),
    statGrid({
      "Episodes ended": formatNumber(episodeCount),
      "Mean executed return": episodeCount ? formatNumber(sumBy(recent, (entry) => entry.mean_return * entry.episodes) / episodeCount) : "-",
      "Intervention rate": interventionRate.toLocaleString("en", { style: "percent", maximumSignificantDigits: 2 }),
      "Missed deadlines": formatNumber(sumBy(recent, getMissedDeadlines)),
    }),
  ];
}

/** Each of a chart's `series` is [name, a function from an entry to its value or null]. */
function listCharts(teachers) {
  const trustSeries = teachers.map((teacher, index) => [teacher.dataset ?? teacher.agent ?? teacher.id, (entry) => entry.trust[index] ?? null]);
  return [
    { title: "Executed returns", series: [["mean return", (entry) => entry.mean_return]], axes: { y: "Return" } },
    { title: "Trust in each teacher", series: trustSeries, axes: { y: "Trust", referenceY: 0.5, range: { y: [0, 1] } } },
    { title: "Interventions", series: [["overridden by an operator", (entry) => entry.intervention_rate]], axes: { y: "Share of steps", startsAtZero: true }, hidesZeros: true },
    { title: "Missed deadlines", series: [["took the fallback", getMissedDeadlines]], axes: { y: "Steps since the last point", startsAtZero: true }, hidesZeros: true },
  ];
}

function buildCurve(history, getValue) {
  const entries = history.filter((entry) => getValue(entry) !== null);
  return { x: entries.map((entry) => entry.steps), mean: entries.map(getValue) };
}

export function renderHistory(page, id, teachers) {
  const charts = listCharts(teachers).map((definition) => {
    const { element, draw } = createChart(page);
    return { ...definition, draw, card: Object.assign(card(definition.title, element), { hidden: true }) };
  });
  const [statsContainer, placeholder] = [h("div"), card(null, emptyState("No episode has ended yet", "Its returns show here, live, once something drives it."))];
  page.poll(1000, async () => {
    const history = await get(url`agents/${id}/history`);
    renderIfChanged(statsContainer, history, renderRecentStats);
    placeholder.hidden = history.some((entry) => entry.episodes);
    for (const chart of charts) {
      chart.curves = chart.series.map(([name, getValue]) => [name, buildCurve(history, getValue)]);
      chart.card.hidden = !chart.curves.some(([, { mean }]) => (chart.hidesZeros ? mean.some(Boolean) : mean.length));
    }
    for (const { card, draw, curves, axes } of charts) if (!card.hidden) await draw(curves, { x: "Steps", ...axes });
  });
  return [statsContainer, h(".columns", placeholder, charts.map((chart) => chart.card))];
}
