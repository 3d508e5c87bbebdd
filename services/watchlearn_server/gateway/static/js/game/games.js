// The games themselves: the player's own shots, and those of a teacher.

import { callWithRetry, post, sleep, url } from "../api.js";
import { h, setChildren } from "../dom.js";
import { createControls } from "./controls.js";
import { showGameInstructions, showNotice } from "./notices.js";
import { createGameRenderer } from "./renderer.js";

const AIM_DELAY_MS = 350; // Before each of a teacher's shots.
const FIRE_DELAY_MS = 300; // After it.
const GAME_END_DELAY_MS = 900;
const getElement = (id) => document.getElementById(id);
const isWatchGame = (scene) => scene.games[scene.game] === "watch";
export const view = createGameRenderer(document.querySelector("canvas"));
let firedCount = 0; // In this game, including the shots whose outcome has not arrived.
const controls = createControls(view, () => {
  firedCount++;
  fireBeam();
  showTank();
});

const fireBeam = () => Object.assign(view, { beamArm: view.arm, beamOpacity: 1 });

function showTank() {
  const { shots, pulls } = view;
  const renderBar = (_, i) => h(shots[i] ? `i.${["miss", "hit"][shots[i].reward] ?? "hidden"}` : i < firedCount ? "i.pending" : "i");
  const tank = setChildren(getElement("tank"), Array.from({ length: pulls }, renderBar));
  tank.style.setProperty("--pulls", pulls);
  tank.ariaLabel = `${shots.length} of ${pulls} shots taken`;
}

function showOutcome({ last, score }) {
  view.shots.push(last);
  showTank();
  setChildren(getElement("score"), `Your minerals: ${score}`);
  setChildren(getElement("announcement"), `Shot ${view.shots.length}, asteroid ${last.arm + 1}: ${["a miss", "a mineral"][last.reward] ?? "outcome hidden"}`);
}

function showScene(scene) {
  const isWatching = isWatchGame(scene);
  document.body.classList.add("in-game");
  view.setAsteroids(scene.arms, scene.looks);
  Object.assign(view, { pilot: isWatching ? "teacher" : "own", pulls: scene.pulls, shots: [...scene.shots], arm: scene.shots.at(-1)?.arm ?? Math.floor(scene.arms / 2) });
  firedCount = scene.shots.length;
  setChildren(getElement("position"), `Zone ${scene.zone + 1} of ${scene.zones}, game ${scene.game + 1} of ${scene.games.length}`);
  setChildren(getElement("role"), isWatching ? "Watch the other pilot" : "Your turn").className = isWatching ? "watch" : "";
  setChildren(getElement("score"), `Your minerals: ${scene.score}`);
  showTank();
}

const sendMove = (scene, move) => callWithRetry(() => post(url`play/players/${scene.player}/moves`, { step: scene.step, ...move }, 10));

/** Plays the rest of `scene`'s game, and returns the scene after it. */
async function playGame(scene) {
  const isWatching = isWatchGame(scene);
  controls.allowShots(isWatching ? 0 : scene.pulls - scene.shots.length);
  do {
    const readyTime = performance.now();
    const shot = isWatching ? null : await controls.takeShot();
    const nextScene = await sendMove(scene, shot && { arm: shot.arm, reaction_ms: Math.round(shot.time - readyTime) });
    if (nextScene.step !== scene.step + 1 || (shot && nextScene.last.arm !== shot.arm)) {
      controls.allowShots(0);
      await showNotice("This game is open in another tab", ["It has moved on there. Close the other tab, and go on here."], ["Go on"], { submitOnEnter: true });
      return nextScene;
    }
    scene = nextScene;
    if (isWatching) {
      view.arm = scene.last.arm;
      await sleep(AIM_DELAY_MS);
      fireBeam();
    }
    showOutcome(scene);
    if (isWatching) await sleep(FIRE_DELAY_MS);
  } while (scene.step % scene.pulls);
  await sleep(GAME_END_DELAY_MS);
  return scene;
}

/** Plays from `scene` to the end of the study, and returns the last scene. */
export async function playGames(scene) {
  try {
    while (scene.state === "playing") {
      controls.allowShots(0);
      showScene(scene);
      if (!scene.shots.length) await showGameInstructions(scene);
      scene = await playGame(scene);
    }
    return scene;
  } finally {
    controls.allowShots(0);
  }
}
