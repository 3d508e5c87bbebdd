import { download, get, remove, session, url } from "../api.js";
import { h } from "../dom.js";
import { actionButton, card, deleteButton, emptyState, formatDateTime, formatNumber, header, jsonDetails, link, pagedList, progressBar, statGrid, table } from "../widgets.js";
import { renderColumnCard, renderTrainingForm, renderUploadForm } from "./dataset-forms.js";

const describeSource = (dataset) => (dataset.uploaded ? "uploaded" : "demonstrated");

export function showList(page) {
  const renderRow = (dataset) => [link(url`#/datasets/${dataset.id}`, dataset.id), formatNumber(dataset.steps), describeSource(dataset), formatDateTime(dataset.created)];
  const renderTable = (datasets) => table(["Dataset", "Steps", "Source", "~Created"], datasets.map(renderRow), { keys: datasets.map((dataset) => dataset.id) });
  const renderEmpty = () => emptyState("No datasets yet", session.canWrite && "Upload a recording, or teach an agent by hand.");
  page.show(header("Datasets"), pagedList(page, "datasets", renderTable, renderEmpty).element, session.canWrite && renderUploadForm());
}

function renderActions({ steps, action_counts, action_ranges }) {
  if (!steps) return emptyState("Nothing has been shown yet", "Steps appear as they are demonstrated.");
  const ranges = action_ranges.map(({ minimum, mean, maximum }, index) => [String(index), ...[minimum, mean, maximum].map((value) => formatNumber(value))]);
  if (ranges.length) return table(["Component", "Minimum", "Mean", "Maximum"], ranges);
  const counts = Object.entries(action_counts).map(([name, stepCount]) => [name, formatNumber(stepCount), progressBar(stepCount / steps, `Share of action ${name}`)]);
  return table(["Action", "Steps", "Share"], counts);
}

export async function showDetail(page, id) {
  const dataset = await get(url`datasets/${id}`, 120);
  const { steps, episodes, shortest, longest, mean_return } = dataset;
  page.show(
    header(
      id,
      `${describeSource(dataset)}, ${formatDateTime(dataset.created)}`,
      ["csv", "npz"].map((format) => actionButton(`Download ${format.toUpperCase()}`, () => download(url`datasets/${id}/${format}`, `${id}.${format}`))),
      deleteButton("Delete this dataset for good?", () => remove(url`datasets/${id}`), "#/datasets"),
    ),
    statGrid({
      Steps: formatNumber(steps),
      Episodes: formatNumber(episodes),
      "Episode length": shortest === longest ? formatNumber(longest) : `${formatNumber(shortest)} to ${formatNumber(longest)}`,
      "Mean return": mean_return === null ? "no rewards" : formatNumber(mean_return),
    }),
    dataset.import_report && renderColumnCard(dataset),
    session.canWrite && steps > 0 && renderTrainingForm(page, dataset),
    h(
      ".columns",
      card("Actions", renderActions(dataset)),
      card("As a teacher in a spec", h("pre", `teachers:\n  - {kind: dataset, id: ${JSON.stringify(id)}}`)),
    ),
    jsonDetails("Its spaces", dataset.spaces),
  );
}
