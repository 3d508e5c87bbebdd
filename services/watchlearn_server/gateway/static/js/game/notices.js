// The game's text screens. The space bar never dismisses one, because players tap it to shoot.

import { h, setChildren } from "../dom.js";

const REDIRECT_DELAY_MS = 3000;
const NEW_PLAYER_LABEL = "I am a new participant";
const notice = document.getElementById("notice");

export const isNoticeOpen = () => !notice.hidden;

/** Resolves to the index of the chosen label. Strings in `content` become paragraphs. */
export function showNotice(title, content, labels = [], { submitOnEnter = false, primaryIndex = 0 } = {}) {
  const { promise, resolve } = Promise.withResolvers();
  const buttons = labels.map((label, index) => h(index === primaryIndex ? "button.primary" : "button", { formNoValidate: index > 0 }, label));
  const onsubmit = (event) => {
    event.preventDefault();
    setChildren(notice).hidden = true;
    resolve(buttons.indexOf(event.submitter));
  };
  notice.onkeydown = (event) => {
    if (event.key !== "Enter") return;
    if (event.repeat) event.preventDefault();
    else if (submitOnEnter && event.target === notice) buttons[0].click();
  };
  const blocks = content.flat().filter(Boolean).map((item) => (typeof item === "string" ? h("p", item) : item));
  const actions = h(".actions", buttons, submitOnEnter && buttons.length === 1 && h("span.keyboard-hint", "or press Enter"));
  setChildren(notice, h("form", { onsubmit }, h("h1", { id: "notice-title" }, title), blocks, actions)).hidden = false;
  notice.scrollTop = 0;
  notice.focus();
  return promise;
}

const RULES = [
  "Each asteroid has its own hidden chance of giving a mineral when you shoot it. Collect as many as you can.",
  "Fly with the ◀ and ▶ buttons or the arrow keys, and shoot with the Shoot button or the space bar. A green gem marks a mineral, and a red cross a miss. A game ends when the tank is full.",
];

/** Resolves to the id that the participant typed, if `asksForId`. */
export async function showWelcome({ welcome, trials }, asksForId) {
  const input = h("input", { type: "text", required: true, maxLength: 200, pattern: "[^\\{\\}%\\[\\]]*[^\\{\\}%\\[\\]\\s]\\s*", autocomplete: "off" });
  const minutes = Math.ceil(trials / 50);
  const duration = `In some games you may watch another pilot mine the same asteroids. It all takes about ${minutes} minute${minutes > 1 ? "s" : ""}.`;
  await showNotice("Asteroid mining", [welcome, RULES, duration, asksForId && h("p", h("label", "Your participant id", input))], ["Start"]);
  return input.value;
}

export const askForConsent = async (text) => (await showNotice("Consent", [text], ["I agree", "I do not agree"])) === 0;

export async function askIfReturning() {
  return (await showNotice("Is this your first time?", ["Someone has already taken part in this browser."], [NEW_PLAYER_LABEL, "That was me"])) === 1;
}

export async function askToResume({ offersNewPlayer }) {
  const labels = offersNewPlayer ? ["Go on", NEW_PLAYER_LABEL] : ["Go on"];
  return (await showNotice("Welcome back", ["You can go on from where your game stopped."], labels, { submitOnEnter: true })) === 0;
}

/** Resolves to the index of the chosen option for each question. */
export async function askQuestions({ welcome, questions }, { instructions, attempts, attempts_left }) {
  const fieldsets = questions.map(({ text, options }, index) =>
    h("fieldset", h("legend", text), options.map((option) => h("label", h("input", { type: "radio", name: `question-${index}`, required: true }), option))),
  );
  const attemptsText = `You have ${attempts_left} attempt${attempts_left > 1 ? "s" : ""}${attempts ? " left" : ""}.`;
  const introduction = attempts ? h("p.warning", `Not every answer was right. Read the instructions again. ${attemptsText}`) : `Answer every question correctly to go on. ${attemptsText}`;
  const rules = h("details", { open: attempts > 0 }, h("summary", "The instructions"), [welcome, ...RULES, instructions].map((text) => text && h("p", text)));
  await showNotice("Check your understanding", [introduction, rules, h("p"), fieldsets], ["Submit"]);
  return fieldsets.map((fieldset) => [...fieldset.elements].findIndex((input) => input.checked));
}

export function showGameInstructions(scene) {
  const isWatching = scene.games[scene.game] === "watch";
  const zoneText = scene.game === 0 ? "These are new asteroids. What you knew of the last ones is of no use here." : "These are the same asteroids as before.";
  const taskText = isWatching ? `Another pilot takes ${scene.pulls} shots. Their minerals are not yours.` : `You have ${scene.pulls} shots.`;
  const hiddenText = isWatching && !scene.rewards_seen && "A grey dot marks each of their shots. You will not see whether it gave a mineral.";
  const content = [scene.step > 0 && zoneText, taskText, hiddenText];
  return showNotice(isWatching ? "Watch another pilot" : "Your turn to mine", content, [isWatching ? "Watch" : "Play"], { submitOnEnter: true });
}

/** Shows a last screen, and resolves on a handover. With `redirects` it goes to `url` by itself, unless there is a debrief to read. */
export function showEnding(title, text, { code, url, debrief }, { redirects, offersNewPlayer }) {
  const isAutomatic = url && redirects && !debrief;
  if (isAutomatic) setTimeout(() => location.assign(url), REDIRECT_DELAY_MS);
  const content = [
    text,
    debrief,
    code && h("p", "Your completion code is ", h("code", code)),
    isAutomatic && "You will be taken back to the study's platform in a moment.",
    url ? h("p", h("a.button.primary", { href: url }, "Return to the study's platform")) : "You can close this page.",
  ];
  return showNotice(title, content, offersNewPlayer ? ["Hand over to the next participant"] : [], { primaryIndex: -1 });
}
