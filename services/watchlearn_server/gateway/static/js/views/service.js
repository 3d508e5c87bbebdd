import { get, session, url } from "../api.js";
import { h, renderIfChanged } from "../dom.js";
import { actionButton, card, emptyState, formatBytes, formatCount, formatDateTime, formatNumber, header, link, progressBar, statGrid, table } from "../widgets.js";

function renderActivity(instance) {
  if (instance.kind === "control") return formatCount(instance.streams, "stream");
  return instance.job ? link(url`#/jobs/${instance.job}`, instance.job) : "idle";
}

function renderStatus({ version, parts, active_jobs, storage }) {
  const workers = parts.filter((instance) => instance.kind === "worker");
  const renderRow = (instance) => [instance.kind === "control" ? "control server" : `worker${instance.gpu ? " with a GPU" : ""}`, instance.host, renderActivity(instance), formatDateTime(instance.started)];
  const storedCounts = `${formatCount(storage.jobs, "job")}, ${formatCount(storage.agents, "agent")} and ${formatCount(storage.datasets, "dataset")}`;
  return [
    statGrid({ "Busy workers": `${workers.filter((worker) => worker.job).length} of ${workers.length}`, "Active jobs": formatNumber(active_jobs), Storage: formatBytes(storage.used_bytes), Version: version }),
    card("Workers and control servers", parts.length ? table(["Part", "Host", "Doing", "~Since"], parts.map(renderRow)) : emptyState("None is running", "Start them with watchlearn worker and watchlearn control.")),
    card(
      "Storage",
      storage.limit_bytes && progressBar(storage.used_bytes / storage.limit_bytes, "Storage used"),
      h("p.muted", `${storedCounts} take ${formatBytes(storage.used_bytes)}${storage.limit_bytes ? ` of ${formatBytes(storage.limit_bytes)}` : ""}.`),
      storage.full && h("p.problem", "It is full, so new work is refused. Delete old jobs, agents or datasets."),
    ),
  ];
}

export function showService(page) {
  const body = h(".stack");
  page.show(header("Service", null, h("a.button", { href: "docs" }, "API reference"), actionButton("Sign out", session.signOut)), body);
  page.poll(1000, async () => renderIfChanged(body, await get("status"), renderStatus));
}
