// A player for recorded steps, with a timeline coloured by the reason for each action.

import { get } from "./api.js";
import { h, setChildren } from "./dom.js";
import { REASON_STYLES, createCartPoleRenderer, createMapRenderer, createReasonLegend, parseMap } from "./renderers.js";
import { formatNumber } from "./widgets.js";

export const canReplay = (env) => ["foraging", "cartpole", "CartPole-v1"].includes(env?.id);

async function createRenderer(env, seed) {
  if (env.id !== "foraging") {
    const { element, draw } = createCartPoleRenderer();
    return { element, frameIntervalMs: 25, draw: (recording, frame) => draw(recording.observations[frame], REASON_STYLES[recording.reasons[frame]][0]) };
  }
  const rows = env.options.map ?? (await get("environments/foraging")).options.map;
  const map = parseMap(typeof rows === "string" ? rows.trim().split(/\s+/) : rows, seed);
  const renderer = createMapRenderer(map);

  function draw(recording, frame) {
    const previousEnd = recording.ends.findLast((end) => end < frame);
    const firstFrame = Math.max((previousEnd ?? -1) + 1, frame - 40);
    const steps = recording.observations.slice(firstFrame, frame + 1).map((observation, i) => ({
      cell: map.toCell(observation),
      colour: REASON_STYLES[recording.reasons[firstFrame + i]][0],
    }));
    renderer.draw(firstFrame - 1 === previousEnd ? [{ cell: map.start }, ...steps] : steps);
  }
  return { element: renderer.element, frameIntervalMs: 110, draw };
}

export async function createReplayPlayer(page, env, seed) {
  const renderer = await createRenderer(env, seed);
  const [timeline, caption] = [h("canvas.timeline", { height: 1 }), h("span.muted.small")];
  let [recording, isPlaying] = [null, false];
  const slider = h("input", { type: "range", min: 0, ariaLabel: "Step", oninput: () => (setPlaying(false), drawFrame()) });
  const button = h("button", { onclick: () => setPlaying(!isPlaying) });

  function drawFrame() {
    renderer.draw(recording, slider.valueAsNumber);
    setChildren(caption, `Step ${formatNumber(recording.first_step + slider.valueAsNumber + 1)}: ${REASON_STYLES[recording.reasons[slider.value]][1]}`);
  }

  function setPlaying(shouldPlay) {
    if (shouldPlay && slider.value === slider.max) slider.value = 0;
    setChildren(button, (isPlaying = shouldPlay) ? "Pause" : "Play");
  }

  function load(nextRecording, autoplay = false) {
    recording = nextRecording;
    Object.assign(slider, { max: recording.reasons.length - 1, value: 0 });
    timeline.width = recording.reasons.length;
    timeline.style.imageRendering = "pixelated";
    const context = timeline.getContext("2d");
    recording.reasons.forEach((reason, i) => {
      context.fillStyle = REASON_STYLES[reason][0];
      context.fillRect(i, 0, 1, 1);
    });
    setPlaying(autoplay);
    drawFrame();
  }

  page.poll(renderer.frameIntervalMs, () => {
    if (!isPlaying) return;
    if (slider.value === slider.max) return setPlaying(false);
    slider.stepUp();
    drawFrame();
  });
  const element = h(".stack", renderer.element, h("div", timeline, h(".row", slider)), h(".row", button, caption), createReasonLegend());
  return { element, load };
}
