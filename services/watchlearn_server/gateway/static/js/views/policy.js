// Cards about a policy: what `trust` found, its export, and new episodes of a saved agent.

import { callWithRetry, download, get, getIfExists, postOnce, remove, session, sleep, url } from "../api.js";
import { h, setChildren } from "../dom.js";
import { canReplay, createReplayPlayer } from "../replay.js";
import { actionButton, card, formField, formatCount, formatNames, formatNumber, formatSentence, link, table } from "../widgets.js";

const ENVIRONMENTS_WITHOUT_VIDEO = ["foraging", "cartpole"];

function formatEstimate({ value, low, high }) {
  if (value === null) return "not measured";
  return low === null ? formatNumber(value) : `${formatNumber(value)} [${formatNumber(low)}, ${formatNumber(high)}]`;
}

const renderOperatorName = ({ group, teacher }) => [group, h(".muted.small", teacher)];

export function renderFindings(title, { deployed, deployed_return, groups }) {
  const renderRow = (group) => [
    renderOperatorName(group),
    formatNumber(group.episode_count),
    formatNumber(group.step_count),
    formatEstimate(group.clone_return),
    formatNumber(group.trial_count),
    group.is_deployed ? "deployed" : group.keep ? "keep" : "-",
  ];
  return card(
    title,
    h("p", `The deployed policy is ${deployed}. Its return is ${formatEstimate(deployed_return)}.`),
    groups.length > 0 && [
      table(["Operator", "Episodes", "~Steps", "Return", "~Trials", "Verdict"], groups.map(renderRow)),
      h("p.muted.small", "An operator's return is that of its clone in the environment, with a 95% interval. An operator whose actions are random gets no clone."),
    ],
  );
}

function renderEpisodeCard(groups, downloadCsv) {
  const keptGroups = groups.filter((group) => group.keep);
  if (!keptGroups.length) return card("Episodes to keep", h("p.muted", "None: no operator's clone did measurably better than random play. Train for more steps, or check the log's columns and the environment."));
  const countEpisodes = (selected) => selected.reduce((total, group) => total + group.episodes.length, 0);
  return card(
    "Episodes to keep",
    h("p", `Keep ${formatNumber(countEpisodes(keptGroups))} of ${formatCount(countEpisodes(groups), "episode")}. Their clones are about as good as the best one.`),
    table(["Operator", "Ids in the file, or else numbers from 0"], keptGroups.map((group) => [renderOperatorName(group), formatNames(group.episodes, "episode")])),
    actionButton("Download them as CSV", downloadCsv),
  );
}

export function renderExportButtons(agentId) {
  const fileStem = agentId.replaceAll("/", "-");
  return [
    actionButton("Export as ONNX", () => download(url`agents/${agentId}/onnx`, `${fileStem}.onnx`)),
    actionButton("Download the agent", () => download(url`agents/${agentId}/file`, `${fileStem}.safetensors`)),
  ];
}

function renderExportCard({ id, steps, score }) {
  const description = ` was saved at step ${formatNumber(steps)}${score === null ? "" : `, and scores ${formatNumber(score)}`}. Either file runs without the service.`;
  return card("Export the policy", h("p", link(url`#/agents/${id}`, "This agent"), description), h(".row", renderExportButtons(id)));
}

/** Runs one episode in a temporary `evaluate` job, and resolves to its result. `statusContainer` says what it waits for. */
async function evaluateAgent(page, fields, statusContainer) {
  let job = await callWithRetry(() => postOnce("jobs", { kind: "evaluate", episodes: 1, ...fields }), page.signal);
  try {
    while (!job.ended) {
      setChildren(statusContainer, job.waiting ? formatSentence(job.waiting) : job.compiling ? "Compiling…" : "Running an episode…");
      await sleep(150);
      job = await callWithRetry(() => get(url`jobs/${job.id}`), page.signal);
    }
    if (job.error) throw new Error(job.error);
    return await get(url`jobs/${job.id}/result`);
  } finally {
    setChildren(statusContainer);
    if (job.ended) await remove(url`jobs/${job.id}`);
  }
}

export function renderVideo(name, { webp, steps, score }) {
  const image = h("img", { src: `data:image/webp;base64,${webp}`, alt: `An episode of the saved policy of ${name}` });
  return [image, h("p.muted.small", `${formatCount(steps, "step")}, with a return of ${formatNumber(score)}.`)];
}

/** A card that records a video on request, or false if this user cannot have one of `agent`. */
export function renderVideoRecorder(page, agent) {
  if (!session.canWrite || !agent.env || ENVIRONMENTS_WITHOUT_VIDEO.includes(agent.env.id)) return false;
  const [statusContainer, videoContainer] = [h("p.muted", { role: "status" }), h("div")];
  const record = async () => {
    const { video } = await evaluateAgent(page, { name: "Video", agent: agent.id, video: true }, statusContainer);
    setChildren(videoContainer, renderVideo(agent.id, video));
  };
  return card("Video", h("p.muted", `One greedy episode in ${agent.env.id}, as a worker renders it.`), actionButton("Record a video", record, "primary"), statusContainer, videoContainer);
}

/** Resolves to a card that replays a new episode on request, or to false if this user cannot have one of `agent`. */
export async function renderReplayCard(page, agent, note) {
  if (!session.canWrite || !canReplay(agent.env)) return false;
  const [player, statusContainer, playerContainer] = [await createReplayPlayer(page, agent.env, agent.seed), h("p.muted", { role: "status" }), h("div")];
  const isDeterministic = agent.env.id === "foraging"; // There, another seed would select another target.
  const playEpisode = async () => {
    const seeds = [isDeterministic ? agent.seed : Math.floor(Math.random() * 2 ** 31)];
    const { episodes, copying } = await evaluateAgent(page, { name: "Replay", agent: agent.id, seeds, record: true }, statusContainer);
    const [{ observations, score }] = episodes;
    player.load({ first_step: -1, observations, ends: [], reasons: observations.map(() => (copying ? "copied" : "own")) }, true);
    setChildren(playerContainer, h("p.muted", `This episode scored ${formatNumber(score)}.`), player.element);
  };
  const description = isDeterministic ? "One greedy episode. This map is deterministic, so it is always the same." : "A new greedy episode each time.";
  return card("Replay", h("p.muted", description, note), actionButton("Play an episode", playEpisode, "primary"), statusContainer, playerContainer);
}

async function renderRunCards(page, jobId, { agent: name, seed, findings }, video) {
  const agent = await callWithRetry(() => getIfExists(url`agents/${jobId}/${name}/${seed}`), page.signal); // There is none with `keep: none`.
  const listedGroups = findings.groups.filter((group) => group.episodes.length);
  const downloadCsv = () => download(url`jobs/${jobId}/kept-episodes.csv?agent=${name}&seed=${seed}`, `${jobId}-kept-episodes.csv`);
  return [
    renderFindings("Operators", findings),
    h(
      ".columns",
      h(".stack", listedGroups.length > 0 && renderEpisodeCard(listedGroups, downloadCsv), agent && renderExportCard(agent)),
      video?.seed === seed ? card("Video", renderVideo(name, video)) : agent && renderVideoRecorder(page, agent),
    ),
  ];
}

/** The cards for one of `runs`, which are a job's findings. If there are several, the user selects it. */
export async function renderJobFindings(page, jobId, runs, videos) {
  const [container, select] = [h(".stack"), h("select", runs.map(({ agent, seed }) => h("option", `${agent}, seed ${seed}`)))];
  const showSelectedRun = async () => {
    const run = runs[select.selectedIndex];
    const cards = await renderRunCards(page, jobId, run, videos[run.agent]);
    if (run === runs[select.selectedIndex]) setChildren(container, cards);
  };
  select.onchange = () => showSelectedRun().catch(page.showError);
  await showSelectedRun();
  return [runs.length > 1 && h(".fields", formField("Findings of", select)), container];
}
