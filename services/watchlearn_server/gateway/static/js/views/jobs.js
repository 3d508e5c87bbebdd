import { get, getIfExists, session, url } from "../api.js";
import { createChart } from "../charts.js";
import { h, renderIfChanged } from "../dom.js";
import { badge, card, emptyState, formatDateTime, formatDuration, formatNumber, header, link, pagedList, progressBar, table } from "../widgets.js";

const getShortId = (job) => job.id.slice(-8);
export const getJobTitle = (job) => job.name ?? `${job.kind} ${getShortId(job)}`;
export const getUnitLabel = (spec) => (spec.steps ? "Steps" : "Episodes");

export function formatProgress(job) {
  if (job.ended) return job.started ? `took ${formatDuration((new Date(job.ended) - new Date(job.started)) / 1000)}` : "";
  const estimate = job.compiling ? ", compiling" : job.seconds_left == null ? "" : `, ${formatDuration(job.seconds_left)} left`;
  return job.waiting ?? `${Math.floor(100 * job.progress)}%${estimate}`;
}

export function showList(page) {
  const selectedIds = new Set();
  const onclick = () => (location.hash = url`#/compare/${[...selectedIds].join(",")}`);
  const compareButton = h("button", { disabled: true, onclick, title: "Tick the jobs to compare" }, "Compare");
  const renderCheckbox = (job) => {
    const onchange = ({ target }) => {
      selectedIds[target.checked ? "add" : "delete"](job.id);
      compareButton.disabled = selectedIds.size < 2;
    };
    return h("input", { type: "checkbox", checked: selectedIds.has(job.id), onchange, ariaLabel: `Compare ${getJobTitle(job)}` });
  };
  const renderRow = (job) => [
    job.kind === "train" && renderCheckbox(job),
    [link(url`#/jobs/${job.id}`, getJobTitle(job)), h(".muted.small", job.about || job.kind)],
    badge(job.state),
    h(".job-progress", job.state === "running" && progressBar(job.progress, "Progress"), h(".muted.small", formatProgress(job))),
    formatDateTime(job.created),
  ];
  const renderNewJobLink = (label) => session.canWrite && h("a.button.primary", { href: "#/new" }, label);
  page.show(
    header("Jobs", null, compareButton, renderNewJobLink("New job")),
    pagedList(
      page,
      "jobs",
      (jobs) => table(["!Compare", "Job", "State", "Progress", "~Created"], jobs.map(renderRow), { keys: jobs.map((job) => job.id) }),
      () => emptyState("No jobs yet", "Train some agents, and watch their curves grow.", renderNewJobLink("Start from an example")),
    ).element,
  );
}

/** Adds the short id to a title that another of `jobs` has too. */
function getDistinctTitle(job, jobs) {
  const isShared = jobs.some((other) => other.id !== job.id && getJobTitle(other) === getJobTitle(job));
  return isShared ? `${getJobTitle(job)} (${getShortId(job)})` : getJobTitle(job);
}

/** Resolves to null if the job was deleted. */
async function fetchOverview(id) {
  const job = await getIfExists(url`jobs/${id}`);
  const overview = job && (await getIfExists(url`jobs/${id}/overview`));
  return overview && { job, ...overview };
}

/** Draws one chart for each combination of metric, environment and x unit. */
export function showComparison(page, ids) {
  const [charts, notes, body, overviewsById] = [new Map(), h("div"), h(".stack"), new Map()];
  const getChartTitle = ({ spec, label }) => `${label} on ${spec.env?.id ?? "datasets"}, by ${getUnitLabel(spec).toLowerCase()}`;
  const isActive = (overview) => overview && !overview.job.ended;
  page.show(header("Compare jobs", "Means over seeds, with 95% intervals. Untick a row to hide its curve."), notes, body);
  page.poll(1500, async () => {
    for (const id of ids.split(",")) {
      if (!overviewsById.has(id) || isActive(overviewsById.get(id))) overviewsById.set(id, await fetchOverview(id));
    }
    const overviews = [...overviewsById.values()].filter(Boolean);
    const getTitle = (job) => getDistinctTitle(job, overviews.map((overview) => overview.job));
    const hasCurves = ({ curves }) => Object.values(curves).some((curve) => curve.x.length);
    const messages = [...overviewsById].flatMap(([id, overview]) => {
      if (!overview) return `Job ${id} was deleted, and is left out.`;
      return hasCurves(overview) ? [] : `${getTitle(overview.job)} has no scores${overview.job.ended ? "" : " yet"}. Its state is ${overview.job.state}.`;
    });
    renderIfChanged(notes, messages, () => messages.length > 0 && card(null, messages.map((message) => h("p", message))));
    const groups = Map.groupBy(overviews.filter(hasCurves), getChartTitle);
    for (const [title, chart] of charts) chart.card.hidden = !groups.has(title);
    for (const [title, group] of groups) {
      if (!charts.has(title)) {
        const chart = createComparisonChart(page);
        charts.set(title, { draw: chart.draw, card: body.appendChild(card(title, chart.elements)) });
      }
      const series = group.flatMap(({ job, curves }) => Object.entries(curves).map(([name, curve]) => ({ key: `${job.id}/${name}`, job, title: getTitle(job), name, curve })));
      await charts.get(title).draw(series, { x: getUnitLabel(group[0].spec), y: group[0].label });
    }
    return overviews.some(isActive);
  });
}

const getCurveLabel = ({ job, title, name }) => `${title}: ${name}${job.state === "succeeded" ? "" : ` (${job.state})`}`;

/** A chart above a table of its latest values, with a checkbox that shows or hides each curve. */
function createComparisonChart(page) {
  const [chart, tableContainer, hiddenKeys] = [createChart(page), h("div"), new Set()];
  let drawCurves;
  const renderCheckbox = ({ key, title, name }) => {
    const onchange = ({ target }) => {
      hiddenKeys[target.checked ? "delete" : "add"](key);
      drawCurves();
    };
    return h("input", { type: "checkbox", checked: true, onchange, ariaLabel: `Show ${title}: ${name}` });
  };
  const renderTable = (series) => {
    const rows = series.map((each) => [renderCheckbox(each), ...renderLatestRow(each)]);
    return table(["!Shown", "Job", "~State", "Agent", "Latest mean", "~95% interval", "~Seeds", "~At"], rows, { keys: series.map(({ key }) => key) });
  };
  function draw(series, axes) {
    renderIfChanged(tableContainer, series, renderTable);
    drawCurves = () => chart.draw(series.map((each) => [getCurveLabel(each), { ...each.curve, visible: !hiddenKeys.has(each.key) }]), axes);
    return drawCurves();
  }
  return { elements: [chart.element, tableContainer], draw };
}

function renderLatestRow({ job, title, name, curve }) {
  const [x, mean, low, high, seeds] = ["x", "mean", "low", "high", "seeds"].map((key) => curve[key].at(-1));
  const formatOptional = (value) => (value == null ? "-" : formatNumber(value));
  const interval = low == null ? "-" : `${formatNumber(low)} to ${formatNumber(high)}`;
  return [link(url`#/jobs/${job.id}`, title), badge(job.state), name, formatOptional(mean), interval, formatOptional(seeds), formatOptional(x)];
}
