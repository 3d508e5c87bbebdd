import { download, get, getText, post, remove, session, url } from "../api.js";
import { createChart } from "../charts.js";
import { h, renderIfChanged, setChildren } from "../dom.js";
import { createReplayPlayer } from "../replay.js";
import { actionButton, badge, card, deleteButton, formatNumber, header, jsonDetails, progressBar, table, toggleGroup, writeButton } from "../widgets.js";
import { formatProgress, getJobTitle, getUnitLabel } from "./jobs.js";
import { renderJobFindings, renderVideo } from "./policy.js";

const MAX_TABLE_ROWS = 200;

export function showDetail(page, id) {
  const [headerContainer, statusContainer, resultContainer, curveChart] = [h("div"), h("div"), h(".stack"), createChart(page)];
  const chartCard = card("Learning curves", h("p.muted.small"), curveChart.element);
  chartCard.hidden = true;
  page.show(headerContainer, statusContainer, chartCard, resultContainer);
  page.poll(700, async () => {
    const job = await get(url`jobs/${id}`);
    renderIfChanged(headerContainer, job.state, () => header(getJobTitle(job), [badge(job.state), " ", job.about], renderActions(job)));
    renderIfChanged(statusContainer, job, () => renderStatus(job));
    const overview = await get(url`jobs/${id}/overview`, 120);
    const { spec } = overview;
    if (Object.values(overview.curves).some((curve) => curve.x.length)) {
      chartCard.hidden = false;
      setChildren(chartCard.children[1], describeCurves(job, overview.curves));
      const range = { x: [0, spec.steps ?? spec.episodes] };
      await curveChart.draw(Object.entries(overview.curves), { x: getUnitLabel(spec), y: overview.label, referenceY: spec.target, range });
    }
    if (job.state === "succeeded") await renderResult(page, id, resultContainer, overview);
    else renderIfChanged(resultContainer, spec, () => jsonDetails("The spec, with every default", spec));
    return !job.ended;
  });
}

function describeCurves({ state }, curves) {
  if (state !== "succeeded") return "Means with 95% intervals, over the seeds that have come so far.";
  return Object.values(curves)[0].seeds[0] > 1 ? "Means with 95% intervals, over all seeds." : "One seed, so there are no intervals.";
}

function renderActions({ id, state, kind, ended }) {
  if (!ended) return writeButton("Cancel", () => post(url`jobs/${id}/cancel`), "danger");
  return [
    state === "succeeded" && [
      h("a.button.primary", { href: url`#/report/${id}` }, "Open the report"),
      actionButton("Download the data", () => download(url`jobs/${id}/report.zip`, `${id}.zip`)),
    ],
    ["train", "search"].includes(kind) && h("a.button", { href: url`#/agents-of/${id}` }, "Its agents"),
    session.canWrite && h("a.button", { href: url`#/new/${id}` }, "Edit and run again"),
    deleteButton("Delete this job, with its result and its agents?", () => remove(url`jobs/${id}`), "#/jobs"),
  ];
}

/** Of a Python traceback, the exception that follows its last frame comes first. */
function renderFailure(error) {
  const lines = error.trimEnd().split("\n");
  const lastFrameIndex = lines.findLastIndex((line) => /^ +File ".*", line \d+/.test(line));
  if (lastFrameIndex < 0) return card("Why it failed", h("p.problem", error));
  const causeIndex = lines.findIndex((line, i) => i > lastFrameIndex && !line.startsWith(" "));
  return card("Why it failed", h("p.problem", lines.slice(causeIndex).join("\n")), h("details", h("summary", "The traceback"), h("pre", { tabIndex: 0 }, error)));
}

function renderStatus(job) {
  if (job.error) return renderFailure(job.error);
  if (job.ended) return null;
  const compilingNote = job.compiling && ". The first job of its kind on a machine compiles for a minute or two; later ones start at once.";
  return card(null, progressBar(job.progress, "Progress"), h("p.muted", formatProgress(job), !job.waiting && compilingNote));
}

/** The chart is drawn only once its card is opened. */
function renderMetrics(page, spec, metrics, speeds) {
  const [chart, names] = [createChart(page), Object.keys(metrics)];
  const draw = () => chart.draw(Object.entries(metrics[select.value]), { x: getUnitLabel(spec), y: select.value });
  const select = h("select", { ariaLabel: "Metric", onchange: draw }, names.map((name) => h("option", name)));
  const rates = Object.entries(speeds).filter(([, speed]) => speed).map(([name, speed]) => `${name}: ${formatNumber(speed)}`);
  const speedNote = rates.length > 0 && h("p.muted.small", `Steps a second. ${rates.join("; ")}.`);
  return card(null, h("details", { ontoggle: draw }, h("summary", "Training metrics"), select, chart.element, speedNote));
}

const renderTableCard = ([title, headings, rows]) =>
  card(title, table(headings, rows.slice(0, MAX_TABLE_ROWS), { className: ".plain" }), rows.length > MAX_TABLE_ROWS && h("p.muted", "The report has the other rows."));

async function renderResult(page, id, container, { spec, tables, trust, metrics, videos, steps_per_second: speeds, films: recordings }) {
  const hasTrustAgent = Object.values(spec.agents ?? {}).some((agent) => agent.algorithm === "trust");
  const runs = hasTrustAgent ? await get(url`jobs/${id}/findings`, 120) : [];
  const findingsCards = runs.length > 0 && (await renderJobFindings(page, id, runs, videos));
  // `findingsCards` has these runs' tables and videos already.
  const otherTables = tables.filter(([title]) => !runs.some(({ agent, seed }) => title.startsWith(`${agent}, seed ${seed}: `)));
  const otherVideos = Object.entries(videos).filter(([name]) => !runs.some(({ agent }) => agent === name));
  const charts = Object.entries(trust).slice(0, 12).map(([name, teachers]) => ({ name, teachers, ...createChart(page) }));
  const cards = charts.map(({ name, element }) => card(charts.length > 1 ? `Trust in each teacher: ${name}` : "Trust in each teacher", h("p.muted.small", "Above the dotted line, a teacher's clone earns more than the agent itself."), element));
  if (Object.keys(recordings).length) cards.push(await renderReplayCard(page, spec, recordings));
  cards.push(...otherVideos.map(([name, video]) => card(`Video: ${name}`, renderVideo(name, video))));
  const [summaryCard, ...tableCards] = otherTables.map(renderTableCard);
  setChildren(
    container,
    summaryCard,
    findingsCards,
    tableCards,
    cards.length > 0 && h(".columns", cards),
    Object.keys(metrics).length > 0 && renderMetrics(page, spec, metrics, speeds),
    jsonDetails("The spec, with every default", spec),
  );
  for (const { teachers, draw } of charts) {
    await draw(Object.entries(teachers), { x: getUnitLabel(spec), y: "Trust", referenceY: 0.5, range: { y: [0, 1] } });
  }
}

async function renderReplayCard(page, spec, recordings) {
  const seed = Array.isArray(spec.seeds) ? spec.seeds[0] : 0;
  const [player, names, segmentButtons] = [await createReplayPlayer(page, spec.env, seed), Object.keys(recordings), h("div")];
  const selectAgent = (name) => {
    const labels = recordings[name].map((recording) => `From step ${formatNumber(recording.first_step + 1)}`);
    setChildren(segmentButtons, toggleGroup(labels, (i) => player.load(recordings[name][i])));
  };
  const agentSelect = h("select", { ariaLabel: "Agent", onchange: () => selectAgent(agentSelect.value) }, names.map((name) => h("option", { value: name }, name)));
  agentSelect.value = names.find((name) => spec.agents[name].algorithm === "trust") ?? names[0];
  selectAgent(agentSelect.value);
  return card(`Replay the training of seed ${seed}`, h(".row", agentSelect, segmentButtons), player.element);
}

export async function showReport(page, id) {
  const backLink = h("a.button", { href: url`#/jobs/${id}` }, "Back to the job");
  page.show(header("Report", "Drawing it…", backLink));
  const srcdoc = await getText(url`jobs/${id}/report`);
  const downloadButton = actionButton("Download", () => download(url`jobs/${id}/report`, `${id}.html`));
  page.show(header("Report", null, downloadButton, backLink), h("iframe", { sandbox: "", srcdoc, title: "The report" }));
}
