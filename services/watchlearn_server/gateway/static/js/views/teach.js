// The user and an agent forage on the same map. This page is the simulator, and a step-control client.

import { callWithRetry, generateRandomId, get, getIfExists, post, remove, url } from "../api.js";
import { h, renderIfChanged } from "../dom.js";
import { REASON_STYLES, createMapRenderer, createReasonLegend, parseMap } from "../renderers.js";
import { encodeFloat32, openStream } from "../stream.js";
import { actionButton, card, formField, formatCount, formatNumber, header, link, statGrid, table, toggleGroup, withFieldErrors } from "../widgets.js";

const MOVES = [[-1, 0], [-1, 1], [0, 1], [1, 1], [1, 0], [1, -1], [0, -1], [-1, -1]];
const KEYS = [["ArrowUp", "KeyW"], ["KeyE"], ["ArrowRight", "KeyD"], ["KeyC"], ["ArrowDown", "KeyX", "KeyS"], ["KeyZ"], ["ArrowLeft", "KeyA"], ["KeyQ"]];
const ARROWS = "↑↗→↘↓↙←↖";
const MOVE_NAMES = ["Up", "Up and right", "Right", "Down and right", "Down", "Down and left", "Left", "Up and left"];
const MAP_SEED = 2;
const USER_COLOUR = "#009E73";
const MAX_EPISODE_STEPS = 60;
const STEP_DELAYS_MS = { Slow: 250, Brisk: 60, "Flat out": 0 };

function createForager(map, colour) {
  const forager = { steps: [{ cell: map.start, colour }], episodeLengths: [] };
  forager.getObservation = () => encodeFloat32(map.toObservation(forager.steps.at(-1).cell));
  forager.reset = () => (forager.steps = [{ cell: map.start, colour }]);

  /** Returns whether the move reached the target. */
  forager.move = (move, stepColour) => {
    const currentCell = forager.steps.at(-1).cell;
    const [r, c] = currentCell.map((value, axis) => value + MOVES[move][axis]);
    const cell = (map.rows[r]?.[c] ?? "#") === "#" ? currentCell : [r, c];
    forager.steps.push({ cell, colour: stepColour });
    const reachedTarget = String(cell) === String(map.target);
    if (reachedTarget) forager.episodeLengths.push(forager.steps.length - 1);
    return reachedTarget;
  };
  return forager;
}

/** The dataset of an agent that was created on this page, or undefined. */
export function getLessonDataset({ id, settings }) {
  const dataset = settings.teachers?.[0]?.dataset;
  return dataset?.startsWith(`${id} lessons`) ? dataset : undefined;
}

/** A deleted agent's dataset remains, and a new agent of the same name must not inherit its walks. */
async function findUnusedDatasetName(agentName) {
  for (let number = 1; ; number++) {
    const name = `${agentName} lessons${number > 1 ? ` ${number}` : ""}`;
    if (!(await getIfExists(url`datasets/${name}`))) return name;
  }
}

export async function showStart(page) {
  const [environment, namedAgents] = await Promise.all([get("environments/foraging"), get("agents?named=true&limit=100")]);
  const [map, name] = [parseMap(environment.options.map, MAP_SEED), h("input", { value: `apprentice-${generateRandomId(2)}`, maxLength: 80 })];
  const renderer = createMapRenderer(map);
  renderer.draw([{ cell: map.start, colour: USER_COLOUR }]);
  const createAgent = async () => {
    const teachers = [{ kind: "live", dataset: await findUnusedDatasetName(name.value) }];
    const settings = { ...environment.agent_defaults, algorithm: "trust", teachers };
    await post("agents", { name: name.value, spaces: environment.spaces, settings });
    location.hash = url`#/teach/${name.value}`;
  };
  const lessonLinks = namedAgents.items.filter(getLessonDataset).map(({ id }) => h("a.button", { href: url`#/teach/${id}` }, id));
  page.show(
    header("Teach by hand", "Walk to the star, and a new agent learns from you. It sees your moves, and never your reward."),
    h(
      ".columns",
      card(null, renderer.element),
      h(
        ".stack",
        card("A new agent", h(".fields", formField("Its name", name)), actionButton("Start teaching", () => withFieldErrors({ name }, createAgent), "primary")),
        lessonLinks.length > 0 && card("Continue a lesson", h(".row", lessonLinks)),
      ),
    ),
  );
}

/** The dataset's episodes, each with a button that calls `onRemove` with its id. */
function renderWalks(episodes, onRemove) {
  if (!episodes.length) return h("p.muted", "None yet.");
  const renderRow = ({ id, steps }, index) => [index + 1, formatCount(steps, "step"), actionButton("Remove", () => onRemove(id))];
  return table(["Walk", "Length", "!Actions"], episodes.map(renderRow), { keys: episodes.map(({ id }) => id) });
}

export async function showLesson(page, name) {
  const [environment, agentInfo] = await Promise.all([get("environments/foraging"), get(url`agents/${name}`)]);
  const [map, dataset] = [parseMap(environment.options.map, MAP_SEED), getLessonDataset(agentInfo)];
  if (!dataset) throw new Error(`the agent ${name} was not created under Teach by hand, so it has no lesson to continue`);
  const renderer = createMapRenderer(map);
  const [statsContainer, walksContainer] = [h("div"), h("div")];
  const user = createForager(map, USER_COLOUR);
  const agent = createForager(map, REASON_STYLES.own[0]);
  const demonstrationController = new AbortController();
  const demonstrationStream = openStream(name, { demonstrate: { dataset, spaces: JSON.stringify(environment.spaces) } }, demonstrationController.signal);
  const agentStream = openStream(name, { drive: { agent: name, canHold: true } }, page.signal);
  let [stepDelayMs, trust, activity] = [0, null, "getting ready"];

  function draw() {
    renderer.draw(user.steps, agent.steps.slice(-MAX_EPISODE_STEPS));
    const formatLastLength = (episodeLengths) => (episodeLengths.length ? `${formatNumber(episodeLengths.at(-1))} steps` : "not yet");
    const stats = { "The agent is": activity, "Its trust in you": trust === null ? "-" : trust.toFixed(2), "Your last walk": formatLastLength(user.episodeLengths), "Its last walk": formatLastLength(agent.episodeLengths) };
    renderIfChanged(statsContainer, stats, statGrid);
  }

  // Moves and removals run in the order of their input, so that a removal never races with a move.
  let queue = Promise.resolve();
  function enqueue(task) {
    const result = queue.then(task);
    queue = result.catch(() => {});
    return result;
  }
  page.signal.addEventListener("abort", () => enqueue(() => demonstrationController.abort()));

  const fetchWalks = () => get(url`datasets/${dataset}/episodes`);
  const refreshWalks = async () => renderIfChanged(walksContainer, await fetchWalks(), (episodes) => renderWalks(episodes, removeWalk));

  function stepUser(move) {
    const show = { observations: user.getObservation(), actions: [move], startsEpisode: user.steps.length === 1 };
    enqueue(() => demonstrationStream.send({ show })).catch(page.showError);
    if (user.move(move, USER_COLOUR)) user.reset();
    draw();
  }

  /** Without `episodeId`, removes the last walk. A walk in progress ends, and is removed too. */
  function removeWalk(episodeId) {
    const isWalking = user.steps.length > 1;
    user.reset();
    draw();
    return enqueue(async () => {
      const lastId = (await callWithRetry(fetchWalks, page.signal)).at(-1)?.id;
      if (lastId === undefined) throw new Error("There is no walk to take back.");
      for (const id of new Set([episodeId ?? lastId, ...(isWalking ? [lastId] : [])])) await remove(url`datasets/${dataset}/episodes/${id}`);
      await refreshWalks();
    });
  }

  let step = { statuses: ["STATUS_START"] };
  async function stepAgent() {
    const reply = await agentStream.send({ step: { ...step, observations: agent.getObservation() } });
    const reason = reply.reasons[0].replace("REASON_", "").toLowerCase();
    [trust, activity] = [reply.trust?.[0] ?? trust, REASON_STYLES[reason]?.[1] ?? activity];
    if (reason === "none") {
      agent.reset();
      step = { statuses: ["STATUS_START"] };
    } else if (reason === "watching") {
      agent.steps.at(-1).colour = REASON_STYLES.watching[0];
      step = { statuses: ["STATUS_HELD"] };
    } else {
      const reachedTarget = agent.move(reply.actions[0], REASON_STYLES[reason][0]);
      const status = reachedTarget ? "TERMINATED" : agent.steps.length > MAX_EPISODE_STEPS ? "TRUNCATED" : "RUNNING";
      step = { statuses: [`STATUS_${status}`], actions: reply.actions, rewards: [reachedTarget ? environment.options.reward : environment.options.step_reward] };
    }
    draw();
    await new Promise((resolve) => setTimeout(resolve, stepDelayMs));
  }

  const onKey = (event) => {
    const move = KEYS.findIndex((keys) => keys.includes(event.code));
    if (move < 0 || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    stepUser(move);
  };
  addEventListener("keydown", onKey, { signal: page.signal });
  const directionPad = [7, 0, 1, 6, null, 2, 5, 4, 3].map((move) => (move === null ? h("span") : h("button", { onclick: () => stepUser(move), ariaLabel: MOVE_NAMES[move] }, ARROWS[move])));
  const keys = (text) => [...text].map((key) => [h("kbd", key), " "]);
  page.show(
    header("Teach by hand", ["You are teaching ", link(url`#/agents/${name}`, name), ". Your walks are kept as ", link(url`#/datasets/${dataset}`, dataset), "."]),
    h(
      ".columns",
      card(null, renderer.element, createReasonLegend([USER_COLOUR, "you"])),
      h(
        ".stack",
        statsContainer,
        card("Walk to the star", h("p.muted", "Use the arrow keys, and ", keys("QEZC"), "for the diagonals. Two or three walks are plenty."), h(".pad", directionPad), actionButton("Take back my last walk", () => removeWalk())),
        card("Your walks", walksContainer),
        card("The agent's pace", toggleGroup(Object.keys(STEP_DELAYS_MS), (i) => (stepDelayMs = Object.values(STEP_DELAYS_MS)[i]), 1)),
      ),
    ),
  );
  draw();
  page.poll(0, stepAgent);
  page.poll(1000, refreshWalks);
}
