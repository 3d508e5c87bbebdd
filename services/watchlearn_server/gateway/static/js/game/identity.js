// The link's token and query, and the browser's record of which player it is.

import { generateRandomId } from "../api.js";

const UNSUBSTITUTED_PLACEHOLDER = /[{}%[\]]/;

/** A platform adds its query either before the link's fragment, or at the very end. */
export function parseLink({ search, hash }) {
  const [token, ...fragmentQuery] = hash.slice(1).split(/[?&]/);
  const entries = [...new URLSearchParams([search, ...fragmentQuery].join("&"))];
  return { token, parameters: new Map(entries.filter(([, value]) => value.trim() && !UNSUBSTITUTED_PLACEHOLDER.test(value))) };
}

/** FNV-1a, so that the browser's storage has no external id. */
const hashText = (text) => [...text].reduce((hash, character) => Math.imul(hash ^ character.codePointAt(0), 16777619) >>> 0, 2166136261).toString(16);

const isReload = () => performance.getEntriesByType("navigation")[0].type !== "navigate";

/** `linkIdentity` is what the link says of its holder. Each distinct value has its own player. */
export function createPlayerStorage(study, linkIdentity) {
  const storageKey = `player of ${study}${linkIdentity && ` ${hashText(linkIdentity)}`}`;
  const getTabPlayer = () => (isReload() ? sessionStorage.getItem(storageKey) : null);
  return {
    hasLinkIdentity: Boolean(linkIdentity),
    getPlayer: () => getTabPlayer() ?? localStorage.getItem(storageKey),
    isReloadOf: (player) => getTabPlayer() === player,

    savePlayer(player) {
      for (const storage of [localStorage, sessionStorage]) storage.setItem(storageKey, player);
    },

    /** The key is the same in every tab and after a lost reply, until a new player replaces `previousPlayer`. */
    getJoinKey(previousPlayer) {
      if (!localStorage.getItem("join secret")) localStorage.setItem("join secret", generateRandomId(16));
      return `${localStorage.getItem("join secret")} ${storageKey} ${previousPlayer}`;
    },
  };
}

/** The last scene of a finished game, for a reload after the link was revoked. */
export const finalSceneCache = {
  load: () => (isReload() ? JSON.parse(sessionStorage.getItem(hashText(location.href))) : null),
  save: (scene) => sessionStorage.setItem(hashText(location.href), JSON.stringify(scene)),
};
