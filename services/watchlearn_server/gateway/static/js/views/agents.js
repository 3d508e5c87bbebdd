import { get, post, remove, session, url } from "../api.js";
import { h, renderIfChanged } from "../dom.js";
import { badge, card, deleteButton, emptyState, formatCount, formatDateTime, formatNumber, header, jsonDetails, link, pagedList, statGrid, table, writeButton } from "../widgets.js";
import { renderHistory } from "./agent-history.js";
import { renderExportButtons, renderFindings, renderReplayCard, renderVideoRecorder } from "./policy.js";
import { getLessonDataset } from "./teach.js";

const TRAINED_AGENTS_PER_PAGE = 500;
const LOWER_IS_BETTER = ["path_length", "action_error"];
const getJobId = (agent) => (agent.id.includes("/") && !agent.id.startsWith("upload/") ? agent.id.split("/")[0] : null);
const renderAgentLink = (agent) => link(url`#/agents/${agent.id}`, agent.id);
const renderJobLink = (agent) => getJobId(agent) && link(url`#/jobs/${getJobId(agent)}`, agent.job_name ?? `train ${getJobId(agent).slice(-8)}`);
const formatMetric = (metric) => `${metric.replace("_", " ")}${LOWER_IS_BETTER.includes(metric) ? " (lower is better)" : ""}`;

// For each sortable column, the value by which it sorts. For a score, a greater value is better.
const SORT_VALUES = {
  Score: ({ score, metric }) => (score === null ? null : LOWER_IS_BETTER.includes(metric) ? -score : score),
  "~Saved at step": (agent) => agent.steps,
  "~Created": (agent) => Date.parse(agent.created),
};

/** Agents with no value come last. Scores are compared within one environment and metric. */
function sortAgents(agents, { heading, order }) {
  const [getValue, sign] = [SORT_VALUES[heading], order === "descending" ? -1 : 1];
  const getGroup = (agent) => (heading === "Score" ? `${agent.env?.id} ${agent.metric}` : "");
  return agents.toSorted((a, b) => (getValue(a) === null) - (getValue(b) === null) || getGroup(a).localeCompare(getGroup(b)) || sign * (getValue(a) - getValue(b)));
}

function renderTrainedAgents(page, job) {
  const sorting = { heading: job ? "Score" : "~Created", order: "descending", sortableHeadings: Object.keys(SORT_VALUES) };
  sorting.onSort = (heading) => {
    Object.assign(sorting, { heading, order: heading === sorting.heading && sorting.order === "descending" ? "ascending" : "descending" });
    list.render(sorting);
  };
  const renderRow = (agent) => [
    renderAgentLink(agent),
    renderJobLink(agent) ?? "uploaded",
    agent.env?.id ?? "-",
    agent.score === null ? "-" : [formatNumber(agent.score), h(".muted.small.nowrap", agent.metric.replace("_", " "))],
    formatNumber(agent.steps),
    formatDateTime(agent.created),
  ];
  const renderTable = (items) => {
    const agents = sortAgents(items, sorting);
    return [
      h("p.muted.small", "A job saves each agent at its best checkpoint, unless its spec says otherwise. The score is that saved agent's, and appears once the job has succeeded. Sorting by score puts the best of each environment first, among the agents on this page."),
      table(["Agent", "~Job", "~Environment", "Score", "~Saved at step", "~Created"], agents.map(renderRow), { keys: agents.map((agent) => agent.id), sorting }),
    ];
  };
  const path = `agents?${job ? `job=${encodeURIComponent(job)}` : "named=false"}&limit=${TRAINED_AGENTS_PER_PAGE}`;
  const list = pagedList(page, path, renderTable, () => emptyState("None yet", "A train job keeps an agent for each of its seeds."), 5000);
  return h("div", h("h2", "Trained by jobs, or uploaded"), list.element);
}

function renderNamedAgents(page) {
  const renderRow = (agent) => [renderAgentLink(agent), badge(agent.streams ? "connected" : "saved"), agent.settings.algorithm, formatNumber(agent.steps), formatDateTime(agent.created)];
  const renderTable = (agents) => table(["Agent", "State", "~Algorithm", "~Steps", "~Created"], agents.map(renderRow), { keys: agents.map((agent) => agent.id) });
  const renderEmpty = () => emptyState("None yet", "A simulator or a robot makes one with client.agents.create.", session.canWrite && h("a.button", { href: "#/teach" }, "Teach one by hand"));
  return h("div", h("h2", "Under step control"), pagedList(page, "agents?named=true&limit=10", renderTable, renderEmpty).element);
}

export function showList(page, job) {
  page.show(header("Agents", job && ["Trained by ", link(url`#/jobs/${job}`, `job ${job}`)]), !job && renderNamedAgents(page), renderTrainedAgents(page, job));
}

export async function showDetail(page, id) {
  const agent = await get(url`agents/${id}`);
  const [isNamed, statsContainer, findingsContainer] = [!id.includes("/"), h("div"), h("div")];
  const trainingNote = getJobId(agent) && [" ", link(url`#/jobs/${getJobId(agent)}`, "Its job"), " replays the training, with the watching."];
  page.show(
    header(
      id,
      getJobId(agent) && ["Trained by ", renderJobLink(agent)],
      session.canWrite && getLessonDataset(agent) && h("a.button", { href: url`#/teach/${id}` }, "Continue teaching"),
      renderExportButtons(id),
      deleteButton("Delete this agent for good?", () => remove(url`agents/${id}`), "#/agents"),
    ),
    statsContainer,
    findingsContainer,
    isNamed && [renderHistory(page, id, agent.settings.teachers ?? []), renderVersions(page, id)],
    h(".columns", renderVideoRecorder(page, agent), await renderReplayCard(page, agent, trainingNote)),
    jsonDetails("Its settings and spaces", { settings: agent.settings, spaces: agent.spaces }),
  );
  page.poll(1000, async () => {
    const current = await get(url`agents/${id}`);
    const state = current.streams ? formatCount(current.streams, "stream") : "saved";
    renderIfChanged(statsContainer, current, () =>
      statGrid({
        Algorithm: current.settings.algorithm,
        ...(current.score !== null && { [`Score: ${formatMetric(current.metric)}`]: formatNumber(current.score) }),
        [isNamed ? "Steps" : "Saved at step"]: formatNumber(current.steps),
        State: state,
        Environment: current.env?.id,
        Seed: String(current.seed),
      }),
    );
    renderIfChanged(findingsContainer, current.findings, () => current.findings && renderFindings("The deployed policy", current.findings));
    return isNamed;
  });
}

function renderVersions(page, id) {
  const container = h("div");
  const restore = (version) => confirm(`Go back to version ${version}? The replay is emptied.`) && post(url`agents/${id}/versions/${version}/restore`);
  const renderRow = ({ version, steps, created }) => [version, formatNumber(steps), formatDateTime(created), writeButton("Restore", () => restore(version))];
  page.poll(2000, async () => {
    renderIfChanged(container, await get(url`agents/${id}/versions`), (versions) => table(["Version", "Steps", "~Kept", "!Actions"], versions.map(renderRow), { keys: versions.map(({ version }) => version) }));
  });
  return card("Versions", container);
}
