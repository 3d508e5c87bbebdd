// Keys and buttons. Input applies at once, and shots are queued, so network delay drops none.

import { isNoticeOpen } from "./notices.js";

const COMMANDS_BY_KEY = { ArrowLeft: "left", ArrowRight: "right", " ": "shoot", ArrowUp: "shoot" };
const buttons = [...document.getElementById("controls").children];

/** `onShot` is called whenever a shot is queued. */
export function createControls(view, onShot) {
  let queuedShots = [];
  let remainingShotCount = 0;
  let resolveWait = () => {};

  /** Accepts input for `shotCount` more shots, and discards any that are queued. */
  function allowShots(shotCount) {
    [queuedShots, remainingShotCount] = [[], shotCount];
    for (const button of buttons) button.disabled = !shotCount;
  }

  function handleCommand(name, time) {
    if (!remainingShotCount) return;
    if (name !== "shoot") {
      view.arm = Math.min(Math.max(view.arm + (name === "left" ? -1 : 1), 0), view.asteroids.length - 1);
      document.getElementById("announcement").textContent = `Asteroid ${view.arm + 1} of ${view.asteroids.length}`;
      return;
    }
    remainingShotCount--;
    queuedShots.push({ arm: view.arm, time });
    onShot();
    resolveWait();
  }

  /** Resolves to the oldest queued shot, with the `time` of its input event. */
  async function takeShot() {
    if (!queuedShots.length) await new Promise((resolve) => (resolveWait = resolve));
    return queuedShots.shift();
  }

  for (const button of buttons) {
    button.onmousedown = (event) => event.preventDefault(); // It would take the focus.
    button.onclick = (event) => handleCommand(button.id, event.timeStamp);
  }
  addEventListener("keydown", (event) => {
    const name = COMMANDS_BY_KEY[event.key];
    if (!name || isNoticeOpen() || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    if (!(event.repeat && name === "shoot")) handleCommand(name, event.timeStamp);
  });
  return { allowShots, takeShot };
}
