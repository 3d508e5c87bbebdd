import { download, get, patch, post, postOnce, remove, session, url } from "../api.js";
import { h, renderIfChanged, setChildren } from "../dom.js";
import { actionButton, badge, card, deleteButton, emptyState, formatDateTime, formatNumber, header, jsonDetails, link, pagedList, progressBar, statGrid, table, writeButton } from "../widgets.js";
import { renderStudyForm } from "./study-form.js";

const renderStateBadge = (study) => badge(study.open ? "open" : "closed");

export function showList(page) {
  const renderRow = (study) => [link(url`#/studies/${study.id}`, study.settings.name), renderStateBadge(study), formatNumber(study.players), formatNumber(study.finished), formatDateTime(study.created)];
  const renderTable = (studies) => table(["Study", "State", "Started", "Finished", "~Created"], studies.map(renderRow), { keys: studies.map((study) => study.id) });
  const renderEmpty = () => emptyState("No studies yet", session.canWrite && "Create one below, and hand out its link.");
  page.show(header("Studies"), pagedList(page, "studies", renderTable, renderEmpty).element, session.canWrite && renderStudyForm());
}

function renderLinkCard(id, { recorded_parameters: [idName] }) {
  const container = h("div");
  const createLink = async () => {
    const href = new URL((await post(url`studies/${id}/links`)).path.slice(1), location.href).href;
    setChildren(container, h("a", { href, target: "_blank", id: "study-link" }, h("pre", href)), h("p.muted.small", "Copy it now: only its hash is kept. You can always make another, and this one goes on working."));
  };
  const revokeLinks = async () => {
    if (!confirm("Stop every link made so far from working?")) return;
    await remove(url`studies/${id}/links`);
    setChildren(container);
  };
  const identityText = idName ? `Have your platform add the parameter ${idName} to it. A participant whose link has no id is asked to type one.` : "Each player has a random id, and nothing from the link's query is stored.";
  return card("The link for players", h("p.muted", `It allows playing this study, and nothing else. ${identityText}`), h(".row", actionButton("Make a link", createLink, "primary"), actionButton("Revoke all links", revokeLinks)), container);
}

function renderDataCard(id) {
  const submitFit = async () => (location.hash = url`#/jobs/${(await postOnce(url`studies/${id}/fit`)).id}`);
  return card(
    "Trials",
    h("p.muted", "Each is stored as it happens. Players who have not finished are included, and excluded players are not."),
    h(
      ".row",
      writeButton("Fit the models", submitFit, "primary"),
      actionButton("Download CSV", () => download(url`studies/${id}/csv`, `${id}.csv`)),
      actionButton("Download the players", () => download(url`studies/${id}/players.csv`, `${id}-players.csv`)),
    ),
  );
}

function renderPlayerList(page, id, settings) {
  const [idName] = settings.recorded_parameters;
  const renderActions = (player) => {
    const path = url`studies/${id}/players/${player.id}`;
    const setExcluded = async (excluded) => {
      await patch(path, { excluded });
      await list.refresh();
    };
    const erase = async () => {
      if (!confirm(`Erase ${player.parameters[idName] ?? player.id}, with their trials and consent record? This cannot be undone.`)) return;
      await remove(path);
      await list.refresh();
    };
    return h(".row.actions", writeButton(player.excluded ? "Include" : "Exclude", () => setExcluded(!player.excluded)), writeButton("Erase", erase, "danger"));
  };
  const columns = Object.entries({
    Player: (player) => [idName && h("b", player.parameters[idName]), h(".muted.small.nowrap", player.id)],
    Group: Object.keys(settings.groups).length > 0 && ((player) => player.group),
    State: (player) => h(".row", badge(player.state), player.excluded && badge("excluded")),
    Progress: (player) => [progressBar(player.step / player.steps, "Progress"), h(".muted.small", `${player.step} of ${player.steps}`)],
    Minerals: (player) => formatNumber(player.score),
    Bonus: settings.bonus_per_mineral > 0 && ((player) => player.bonus.toFixed(2)),
    [settings.consent ? "~Consented" : "~Joined"]: (player) => (player.joined ? formatDateTime(player.consented ?? player.joined) : "-"),
    "!Actions": session.canWrite && renderActions,
  }).filter(([, renderCell]) => renderCell);
  const renderRow = (player) => columns.map(([, renderCell]) => renderCell(player));
  const renderTable = (players) => table(columns.map(([heading]) => heading), players.map(renderRow), { keys: players.map((player) => player.id) });
  const list = pagedList(page, url`studies/${id}/players`, renderTable, () => emptyState("Nobody has joined yet", "Players appear here as they start."), 3000);
  return h("div", h("h2", "Players"), list.element);
}

function renderStats({ settings, players, finished, declined, screened_out, excluded, group_sizes }) {
  return statGrid({
    Started: formatNumber(players),
    Finished: formatNumber(finished),
    Declined: settings.consent ? formatNumber(declined) : null,
    "Screened out": settings.questions.length ? formatNumber(screened_out) : null,
    Excluded: formatNumber(excluded),
    ...Object.fromEntries(Object.entries(group_sizes).map(([name, size]) => [`Group ${name}`, formatNumber(size)])),
  });
}

export async function showDetail(page, id) {
  const [headerContainer, statsContainer, { settings }] = [h("div"), h("div"), await get(url`studies/${id}`)];
  const cards = h(".columns", session.canWrite && renderLinkCard(id, settings), renderDataCard(id));
  page.show(headerContainer, statsContainer, cards, renderPlayerList(page, id, settings), jsonDetails("Its settings", settings));
  page.poll(1500, async () => {
    const study = await get(url`studies/${id}`);
    const closeStudy = () => confirm("Close it to new players, for good?") && post(url`studies/${id}/close`);
    renderIfChanged(headerContainer, study.open, () =>
      header(settings.name, renderStateBadge(study), study.open && writeButton("Close to new players", closeStudy), deleteButton("Delete this study, with all its trials?", () => remove(url`studies/${id}`), "#/studies")),
    );
    renderIfChanged(statsContainer, study, renderStats);
  });
}
