// A participant's way through a study. The server holds all state, so a reload resumes at the same shot.

import { callWithRetry, generateRandomId, get, getIfExists, post, session, url } from "../api.js";
import { createPlayerStorage, finalSceneCache, parseLink } from "./identity.js";
import { playGames, view } from "./games.js";
import { askForConsent, askIfReturning, askQuestions, askToResume, showEnding, showNotice, showWelcome } from "./notices.js";

const MESSAGES_BY_STATUS = {
  403: "This is not a study's link. Ask the researcher for the link for players.",
  404: "Your game is no longer stored: it was left unstarted for too long, or the researcher removed it. Reload this page to start again.",
  409: "This study is closed to new players. Contact the researcher if you expected to take part.",
  413: "This study has no room for another player. Contact the researcher.",
};
const link = parseLink(location);

/** Resolves to the player's scene, or to null if the participant declines. */
async function enroll(invitation, key) {
  const recordedNames = invitation.recorded_parameters;
  const parameters = Object.fromEntries([...link.parameters].filter(([name]) => recordedNames.includes(name)));
  const asksForId = recordedNames.length > 0 && !link.parameters.has(recordedNames[0]);
  // In a closed study, the request can only find a player who joined earlier.
  if (invitation.open && invitation.consent && !(await askForConsent(invitation.consent))) return null;
  if (invitation.open || asksForId) {
    const typedId = await showWelcome(invitation, asksForId);
    if (asksForId) parameters[recordedNames[0]] = typedId;
  }
  return callWithRetry(() => post("play/players", { key, parameters, consent: invitation.open }, 20));
}

async function decline() {
  const request = { key: generateRandomId(16) };
  const ending = await callWithRetry(() => post("play/declines", request, 20));
  await showEnding("You have declined", "You are not taking part, and nothing about you was stored.", ending, { redirects: true });
}

async function runComprehensionCheck(invitation, scene) {
  if (scene.instructions && !scene.attempts) await showNotice("Before you start", [scene.instructions], ["Go on"]);
  while (scene.state === "checking") {
    const attempt = { attempt: scene.attempts, answers: await askQuestions(invitation, scene) };
    scene = await callWithRetry(() => post(url`play/players/${scene.player}/answers`, attempt, 20));
  }
  return scene;
}

function showFinalScene(scene, options) {
  document.body.classList.remove("in-game");
  if (scene.state === "finished") return showEnding("Thank you", `You mined ${scene.score} mineral${scene.score === 1 ? "" : "s"}.`, scene.ending, options);
  return showEnding("You cannot take part", "Not every answer was right, so the study ends here. Thank you for your time.", scene.ending, options);
}

/** Resolves to whether the person at the browser is `scene`'s player. In a lab it may be the next participant. */
async function confirmIdentity(scene, storage) {
  if (!scene.ending) return askToResume({ offersNewPlayer: !storage.hasLinkIdentity });
  return storage.hasLinkIdentity || storage.isReloadOf(scene.player) || askIfReturning();
}

/** Resolves to the scene of the stored player or of a new one, or to null if the participant declines. */
async function findOrEnrollPlayer(invitation, storage) {
  let previousPlayer = storage.getPlayer();
  let scene = previousPlayer && (await callWithRetry(() => getIfExists(url`play/players/${previousPlayer}`)));
  // A join also returns a player with progress, if another tab or device joined first.
  while (!scene || !(await confirmIdentity(scene, storage))) {
    previousPlayer = scene?.player ?? previousPlayer;
    scene = await enroll(invitation, storage.getJoinKey(previousPlayer));
    if (!scene?.step && !scene?.attempts) break;
  }
  return scene;
}

async function runStudy() {
  view.setAsteroids(12, 1);
  const invitation = await callWithRetry(() => get("play"));
  const [idName] = invitation.recorded_parameters;
  const storage = createPlayerStorage(invitation.study, idName ? (link.parameters.get(idName) ?? "") : String([...link.parameters].sort()));
  const firstScene = await findOrEnrollPlayer(invitation, storage);
  if (!firstScene) return decline();
  storage.savePlayer(firstScene.player);
  finalSceneCache.save(null);
  const finalScene = await playGames(await runComprehensionCheck(invitation, firstScene));
  finalSceneCache.save(finalScene);
  await showFinalScene(finalScene, { redirects: !firstScene.ending, offersNewPlayer: !storage.hasLinkIdentity && !finalScene.ending.url });
  sessionStorage.clear(); // The next participant is at the browser.
  location.reload();
}

function showFailure(error) {
  const finalScene = finalSceneCache.load();
  if (finalScene) return showFinalScene(finalScene, { redirects: false });
  document.body.classList.remove("in-game");
  const fallback = error.status === 401 ? error.message : `Something went wrong: ${error.message}. Reload this page to go on from your last shot.`;
  return showNotice("The game cannot continue", [MESSAGES_BY_STATUS[error.status] ?? fallback]);
}

addEventListener("hashchange", () => location.reload());
session.token = encodeURIComponent(link.token);
session.onResponse = (apiError) => (document.getElementById("outage-banner").hidden = !apiError?.isUnavailable);
runStudy().catch(showFailure);
