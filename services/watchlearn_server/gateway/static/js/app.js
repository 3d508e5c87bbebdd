// Routing from the URL fragment to a view.

import { get, session, sleep } from "./api.js";
import { h, renderIfChanged, setChildren } from "./dom.js";
import { finishSignOut, isSigningOut, loadToken, requestSignOut, showSignInForm, signInWithCode, storeToken } from "./sign-in.js";
import * as agents from "./views/agents.js";
import * as datasets from "./views/datasets.js";
import * as job from "./views/job.js";
import * as jobs from "./views/jobs.js";
import { showNewJob } from "./views/new-job.js";
import { showService } from "./views/service.js";
import * as studies from "./views/studies.js";
import * as teach from "./views/teach.js";
import { card, formatCount, formatSentence, header, link } from "./widgets.js";

// First path segment -> [view without an id, view with an id, active navigation link].
const ROUTES = {
  jobs: [jobs.showList, job.showDetail],
  new: [showNewJob, showNewJob, "jobs"],
  compare: [jobs.showList, jobs.showComparison, "jobs"],
  report: [jobs.showList, job.showReport, "jobs"],
  agents: [agents.showList, agents.showDetail],
  "agents-of": [agents.showList, agents.showList, "agents"],
  datasets: [datasets.showList, datasets.showDetail],
  teach: [teach.showStart, teach.showLesson],
  studies: [studies.showList, studies.showDetail],
  service: [showService, showService],
};
const WRITING_ROUTES = ["new", "teach"];
const main = document.querySelector("main");
const outageBanner = document.querySelector("#outage-banner");
const statusSummary = document.querySelector("#status-summary");
let caller = null; // The signed-in token's name and scope, once they are known.
let pageController = new AbortController();

/** Creates the context passed to a view. The next navigation aborts its `signal`, rendering and polling. */
function createPage() {
  pageController.abort();
  const { signal } = (pageController = new AbortController());
  const show = (...content) => signal.aborted || setChildren(main, ...content);
  const showError = (error) => show(header("This page could not be loaded"), card(null, h("p", formatSentence(error.message)), h("p", "Reload it, or go to ", link("#/jobs", "the list of jobs"), ".")));

  /** Calls `refresh` every `intervalMs` until it returns false. Outages do not stop the polling. */
  async function poll(intervalMs, refresh) {
    while (!signal.aborted) {
      try {
        if (!document.hidden && (await refresh()) === false) return;
      } catch (error) {
        if (!error.isUnavailable) return showError(error);
      }
      await sleep(intervalMs);
    }
  }
  return { signal, show, poll, showError };
}

function showSignedOut(reason) {
  caller = null;
  renderIfChanged(statusSummary, null, () => []);
  showSignInForm(createPage(), reason, handleRoute);
}

async function handleRoute() {
  if (isSigningOut()) await finishSignOut(createPage());
  const code = location.hash.match(/^#code=([\w-]+)$/)?.[1];
  if (code) {
    caller = null;
    try {
      await signInWithCode(code);
    } catch (error) {
      if (!loadToken()) return showSignedOut(error.message);
    }
  }
  if (!loadToken()) return showSignedOut();
  showView(createPage());
}

function showView(page) {
  const [, segment, ...rest] = location.hash.split("/");
  const [viewWithoutId, viewWithId, activeLink = segment] = Object.hasOwn(ROUTES, segment) ? ROUTES[segment] : [jobs.showList, jobs.showList, "jobs"];
  for (const link of document.querySelectorAll("#links a")) {
    link.ariaCurrent = link.hash === `#/${activeLink}` ? "page" : null;
  }
  if (caller) main.focus({ preventScroll: true }); // After a navigation, Tab goes on from the new view.
  page.show();
  page.poll(1000, async () => {
    caller = await get("me");
    session.canWrite = caller.scope === "full";
    document.querySelector("#links [href='#/teach']").hidden = !session.canWrite;
    if (WRITING_ROUTES.includes(segment) && !session.canWrite) {
      page.show(header("Read only"), card(null, h("p", "This sign-in can only read. To make changes, sign in with a token that has the scope full.")));
    } else {
      const id = rest.length ? decodeURIComponent(rest.join("/")) : undefined;
      await (id ? viewWithId : viewWithoutId)(page, id);
    }
    page.poll(2000, refreshStatusSummary);
    return false;
  });
}

async function refreshStatusSummary() {
  const { parts, active_jobs } = await get("status");
  const workers = parts.filter((part) => part.kind === "worker");
  if (!caller) return;
  renderIfChanged(statusSummary, [workers.filter((worker) => worker.job).length, workers.length, active_jobs, caller], ([busy, total]) => [
    h("p", total ? `${busy} of ${formatCount(total, "worker")} busy` : "No worker is running"),
    h("p", formatCount(active_jobs, "active job")),
    h("p", `Signed in as ${caller.name}${session.canWrite ? "" : " (read only)"}`),
  ]);
}

session.signOut = () => {
  requestSignOut();
  return handleRoute();
};
session.onResponse = (apiError, path) => {
  outageBanner.hidden = !apiError?.isUnavailable;
  if (apiError?.isUnavailable) setChildren(outageBanner, `The service is unavailable: ${apiError.message}. Retrying.`);
  const isSignInRequest = ["sessions", "sign-in-codes", "sessions/current"].includes(path);
  if (apiError?.status === 401 && session.token && !isSignInRequest) {
    storeToken(null);
    showSignedOut("Your sign-in has ended. Sign in again.");
  }
};
addEventListener("hashchange", handleRoute);
addEventListener("storage", () => session.token !== loadToken() && handleRoute()); // Another tab signed in or out.
loadToken();
handleRoute();
