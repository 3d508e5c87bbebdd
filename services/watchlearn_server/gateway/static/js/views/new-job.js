import { getText, postOnce, url } from "../api.js";
import { h, setChildren } from "../dom.js";
import { drafts } from "../drafts.js";
import { actionButton, card, header, toggleGroup } from "../widgets.js";

const EXAMPLES = {
  teachers: "Good and bad teachers",
  foraging: "Foraging, four agents",
  gymnasium: "A Gymnasium task",
  population: "A population",
  bandits: "Social bandits",
};

function createEditor(onEdit) {
  const [gutter, problemList] = [h(".lines", { ariaHidden: "true" }), h(".problem", { role: "alert" })];
  const oninput = () => {
    showProblems([]);
    onEdit();
  };
  const textarea = h("textarea", { spellcheck: false, wrap: "off", ariaLabel: "The spec", oninput });

  function showProblems(problems) {
    const lineCount = textarea.value.split("\n").length;
    textarea.rows = Math.max(lineCount + 1, 14);
    textarea.ariaInvalid = problems.length ? "true" : null;
    setChildren(
      gutter,
      Array.from({ length: lineCount }, (_, i) => {
        const problem = problems.find(({ line }) => Number(line) === i + 1);
        return problem ? h(".invalid-line", i + 1, h("span", problem.message.split("\n")[0])) : h("div", i + 1);
      }),
    );
    const renderProblem = ({ line, field, message }) => h("p", h("b", [line && `Line ${line}`, field !== "spec" && field].filter(Boolean).join(", ") || "The spec"), `: ${message}`);
    setChildren(problemList, problems.map(renderProblem));
  }

  const setText = (value) => {
    textarea.value = value;
    showProblems([]);
  };
  return { elements: [h(".editor", gutter, textarea), problemList], textarea, showProblems, setText };
}

/** If `sourceJobId` is given, the editor starts with that job's spec. Each source has its own draft. */
export async function showNewJob(page, sourceJobId) {
  const sources = await Promise.all(Object.entries(EXAMPLES).map(async ([id, label]) => ({ id, label, text: await fetchExample(id) })));
  if (sourceJobId) sources.unshift({ id: sourceJobId, label: "The job's spec", text: await getText(url`jobs/${sourceJobId}/spec`) });
  const { elements, textarea, showProblems, setText } = createEditor(saveDraft);
  const draftNote = h(".row", h("span.muted.small", "Your edits are kept in this browser."), actionButton("Discard my edits", discardDraft));
  let source;

  function saveDraft() {
    draftNote.hidden = textarea.value === source.text;
    drafts.save(`spec ${source.id}`, draftNote.hidden ? null : textarea.value);
  }

  function discardDraft() {
    if (!confirm("Discard your edits of this spec?")) return;
    setText(source.text);
    saveDraft();
    textarea.focus();
  }

  function selectSource(index) {
    source = sources[index];
    if (!sourceJobId) drafts.save("selected example", source.id);
    setText(drafts.load(`spec ${source.id}`) ?? source.text);
    saveDraft();
  }

  async function submit() {
    const draftName = `spec ${source.id}`;
    try {
      const job = await postOnce("jobs", textarea.value);
      drafts.save(draftName, null); // The job has the spec now.
      location.hash = url`#/jobs/${job.id}`;
    } catch (error) {
      if (!error.problems?.length) throw error;
      showProblems(error.problems);
    }
  }

  const initialId = sourceJobId ?? drafts.load("selected example");
  const sourceButtons = toggleGroup(sources.map(({ label }) => label), selectSource, Math.max(sources.findIndex(({ id }) => id === initialId), 0));
  page.show(
    header("New job", "Pick an example, and edit it as you like. A spec is YAML or JSON."),
    card(null, sourceButtons, elements, h(".row.spread", actionButton("Start the job", submit, "primary"), draftNote)),
  );
}

async function fetchExample(name) {
  try {
    return await (await fetch(`static/examples/${name}.yaml`)).text();
  } catch (error) {
    throw Object.assign(error, { isUnavailable: true });
  }
}
