// From a log to a policy: the forms that upload a file, correct its columns, and train on it.

import { get, post, postOnce, remove, session, url } from "../api.js";
import { h } from "../dom.js";
import { actionButton, card, checkboxField, formField, formatNames, formatSentence, link, table, withFieldErrors } from "../widgets.js";

const COLUMN_ROLES = ["observation", "action", "episode", "reward", "time", "done", "group"];
let lastUpload = null; // The service does not keep the file, so a correction sends it again.

/** `values` has the initial text of each input. */
function createUploadInputs(values = {}) {
  const inputs = {
    file: h("input", { type: "file" }),
    name: h("input"),
    bins: h("input", { type: "number", min: 2, placeholder: "none: they stay continuous" }),
    gap: h("input", { type: "number", min: 0, step: "any", placeholder: "five times the median" }),
    ...Object.fromEntries(COLUMN_ROLES.map((role) => [role, h("input", { placeholder: role === "group" ? "none" : "inferred" })])),
  };
  for (const [name, input] of Object.entries(inputs)) input.value = values[name] ?? "";
  return inputs;
}

const renderFileFields = (inputs, nameLabel) => h(".fields", formField("File", inputs.file), formField(nameLabel, inputs.name));

function renderLayoutFields(inputs) {
  const columnFields = COLUMN_ROLES.map((role) => formField(`Columns: ${role}`, inputs[role], role === "observation" ? ".wide" : ""));
  return h(".fields", columnFields, formField("Bins for each continuous command", inputs.bins), formField("Longest pause within an episode", inputs.gap));
}

/** Resolves to the new dataset's id. An input that still has its text in `inferredValues` is not sent. */
async function uploadFile({ file, ...inputs }, inferredValues = {}) {
  if (!file.files.length) throw new Error("Choose a file first.");
  const values = Object.entries(inputs).map(([name, input]) => [name, input.value]).filter(([name, value]) => value !== inferredValues[name]);
  const splitValue = (name, value) => (COLUMN_ROLES.includes(name) ? value.split(",") : [value]).map((part) => part.trim()).filter(Boolean);
  const parameters = values.flatMap(([name, value]) => splitValue(name, value).map((part) => [name, part]));
  const { id } = await post(`datasets?${new URLSearchParams(parameters)}`, file.files[0]);
  lastUpload = { id, file: file.files[0], bins: inputs.bins.value, gap: inputs.gap.value };
  return id;
}

export function renderUploadForm() {
  const inputs = createUploadInputs();
  let suggestedName = "";
  inputs.file.onchange = () => {
    const isEdited = inputs.name.value !== "" && inputs.name.value !== suggestedName;
    suggestedName = inputs.file.files[0]?.name.replace(/\.\w+(\.gz)?$/, "") ?? "";
    if (!isEdited) inputs.name.value = suggestedName;
  };
  const upload = async () => (location.hash = url`#/datasets/${await uploadFile(inputs)}`);
  return card(
    "Upload demonstrations",
    h("p.muted", "CSV (also gzipped), xlsx, Parquet, JSON Lines, NPZ, HDF5, or a Minari or LeRobot directory as a zip file. Next you confirm its columns, and can train a policy from it."),
    renderFileFields(inputs, "Name"),
    h("details", h("summary", "Other column names (separate several with commas), continuous commands, timestamps"), renderLayoutFields(inputs)),
    actionButton("Upload", () => withFieldErrors(inputs, upload), "primary"),
  );
}

/** "log" becomes "log v2", and "log v2" becomes "log v3". */
function incrementVersion(name) {
  const [, stem = name, version = 1] = name.match(/^(.*) v(\d+)$/) ?? [];
  return `${stem} v${Number(version) + 1}`;
}

/** The corrected dataset has a new name, so that a refused correction leaves the original as it is. */
function renderCorrectionForm({ id, spaces, import_report: { columns, explicit_roles: explicitRoles } }) {
  const upload = lastUpload?.id === id ? lastUpload : null;
  const columnValues = COLUMN_ROLES.map((role) => [role, columns[role]?.join(", ")]);
  const inferredValues = Object.fromEntries(columnValues.filter(([role]) => !explicitRoles.includes(role)));
  const inputs = createUploadInputs({ ...Object.fromEntries(columnValues), name: incrementVersion(id), bins: upload?.bins ?? spaces.action.bins?.[0], gap: upload?.gap });
  if (upload) {
    const transfer = new DataTransfer();
    transfer.items.add(upload.file);
    inputs.file.files = transfer.files;
  }
  const deletesOriginal = h("input", { type: "checkbox", checked: upload !== null });
  const readAgain = async () => {
    const correctedId = await uploadFile(inputs, inferredValues);
    if (deletesOriginal.checked && correctedId !== id) await remove(url`datasets/${id}`);
    location.hash = url`#/datasets/${correctedId}`;
  };
  return h(
    "details",
    h("summary", "Correct the columns"),
    h("p.muted", "Separate several names with commas. A role that you leave empty is inferred. If a column says who acted, name it as the group.", !upload && " Choose the file again, because the service keeps only the columns that it read."),
    renderLayoutFields(inputs),
    renderFileFields(inputs, "Name of the corrected dataset"),
    checkboxField(`Delete ${id} once the corrected dataset is stored`, deletesOriginal),
    actionButton("Read the file again", () => withFieldErrors(inputs, readAgain)),
  );
}

export function renderColumnCard(dataset) {
  const { format, columns, explicit_roles: explicitRoles, unused_columns: unusedColumns, notes } = dataset.import_report;
  const unusedByReason = Map.groupBy(Object.keys(unusedColumns), (name) => unusedColumns[name]);
  const rows = [
    ...Object.entries(columns).map(([role, names]) => [role, formatNames(names, "column"), explicitRoles.includes(role) ? "named at upload" : "inferred"]),
    ...[...unusedByReason].map(([reason, names]) => ["left out", formatNames(names, "column"), reason]),
  ];
  return card(
    session.canWrite ? "Confirm the columns" : "Columns",
    h("p.muted", `The file was read as ${format}.`, session.canWrite && " If these roles are right, train a policy below."),
    table(["Role", "Columns", "Why"], rows),
    notes.map((note) => h("p.muted", note)),
    session.canWrite && renderCorrectionForm(dataset),
  );
}

/** The service reports a mismatch at the spec's teacher, which the form has no input for. */
function rethrowMismatchAtEnvironment(error) {
  for (const problem of error.problems.filter(({ field }) => field.startsWith("teachers"))) {
    Object.assign(problem, { field: "env", message: `${formatSentence(problem.message)} Choose another environment, or correct the columns.` });
  }
  throw error;
}

export function renderTrainingForm(page, dataset) {
  const inputs = {
    env: h("select", h("option", { value: "" }, "Choose one")),
    steps: h("input", { type: "number", min: 1, value: 20000 }),
    video: h("input", { type: "checkbox" }),
  };
  const noWorkerNote = h("p.problem", { hidden: true }, "No worker is running, so there is no environment to choose. Start one with watchlearn worker.");
  page.poll(2000, async () => {
    const ids = (await get("environments")).toSorted((a, b) => a.localeCompare(b));
    inputs.env.append(...ids.map((id) => h("option", id)));
    noWorkerNote.hidden = ids.length > 0;
    return ids.length === 0;
  });
  const train = async () => {
    if (!inputs.env.value) throw new Error("Choose an environment first.");
    const teacher = { kind: "dataset", id: dataset.id, group_by: dataset.import_report?.columns.group?.[0] ?? "auto" };
    const spec = { name: dataset.id, env: inputs.env.value, steps: Number(inputs.steps.value), teachers: [teacher], video: inputs.video.checked };
    location.hash = url`#/jobs/${(await postOnce("jobs", spec).catch(rethrowMismatchAtEnvironment)).id}`;
  };
  return card(
    "Train a policy from it",
    h("p.muted", "The agent finds the operators in this log, tries a clone of each in the environment, and improves on the best. For an environment with options, ", link("#/new", "write a spec"), "."),
    h(".fields", formField("Environment", inputs.env), formField("Training steps", inputs.steps)),
    noWorkerNote,
    checkboxField("Record a video, which needs an environment that the workers can render", inputs.video),
    actionButton("Train", () => withFieldErrors(inputs, train), "primary"),
  );
}
