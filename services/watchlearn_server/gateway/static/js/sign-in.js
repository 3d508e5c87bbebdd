// Signing in and out. The session's token is in the page's own storage.

import { callWithRetry, post, remove, session } from "./api.js";
import { h } from "./dom.js";
import { drafts } from "./drafts.js";
import { actionButton, card, formField, formatSentence, header } from "./widgets.js";

const TOKEN_KEY = "watchlearn token";
const SIGN_OUT_KEY = "watchlearn sign-out"; // Set until the service confirms the sign-out.
const ROUTE_KEY = "watchlearn route"; // The view that was requested before the sign-in.

export const loadToken = () => (session.token = localStorage.getItem(TOKEN_KEY));
export const isSigningOut = () => localStorage.getItem(SIGN_OUT_KEY) !== null;
export const requestSignOut = () => localStorage.setItem(SIGN_OUT_KEY, "");

export function storeToken(token) {
  session.token = token;
  if (token) localStorage.setItem(TOKEN_KEY, token);
  else localStorage.removeItem(TOKEN_KEY);
}

/** Exchanges `code` for a session, and restores the route that was requested before. */
export async function signInWithCode(code) {
  const route = location.hash.startsWith("#/") ? location.hash : localStorage.getItem(ROUTE_KEY);
  history.replaceState(null, "", route ?? "#/jobs");
  storeToken((await post("sessions", { code })).token);
  localStorage.removeItem(ROUTE_KEY);
}

/** Retries until the service has ended the session. */
export async function finishSignOut(page) {
  page.show(header("Signing out"), card(null, h("p", { role: "status" }, "You are still signed in until the service confirms this. Keep this page open: it is retrying.")));
  try {
    await callWithRetry(() => remove("sessions/current"));
  } catch (error) {
    if (error.status !== 401) throw error; // With 401, the session has already ended.
  }
  storeToken(null);
  drafts.clear();
  localStorage.removeItem(SIGN_OUT_KEY);
}

export function showSignInForm(page, reason, onSignIn) {
  if (location.hash.startsWith("#/")) localStorage.setItem(ROUTE_KEY, location.hash);
  const input = h("input", { type: "password", autocomplete: "off" });
  const submit = async () => {
    session.token = input.value.trim();
    try {
      await signInWithCode((await post("sign-in-codes")).code);
    } catch (error) {
      session.token = null;
      throw error.status === 401 ? new Error("That token is wrong, or revoked. Check it, or create another.") : error;
    }
    onSignIn();
  };
  const button = actionButton("Sign in", submit, "primary");
  input.addEventListener("keydown", (event) => event.key === "Enter" && button.firstChild.click());
  page.show(
    header("Sign in"),
    card(null, reason && h("p.problem", formatSentence(reason)), h("p", "Run ", h("code", "watchlearn dashboard"), " and open the link that it prints, or paste a token."), h(".fields", formField("Token", input)), button),
  );
}
