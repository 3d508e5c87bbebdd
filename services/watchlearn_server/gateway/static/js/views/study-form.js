import { postOnce, url } from "../api.js";
import { h } from "../dom.js";
import { drafts } from "../drafts.js";
import { actionButton, card, formField, withFieldErrors } from "../widgets.js";

const DRAFT_NAME = "study";
const createFieldError = (field, message) => Object.assign(new Error(message), { problems: [{ field, message }] });

function parseJsonObject(field, text) {
  try {
    return JSON.parse(text.trim() || "{}");
  } catch (error) {
    throw createFieldError(field, `This is not valid JSON: ${error.message}`);
  }
}

/** Blank lines separate questions. A question's first line is its text, and "*" marks the correct option. */
function parseQuestions(text) {
  return text.split(/\n\s*\n/).filter((block) => block.trim()).map((block) => {
    const [question, ...lines] = block.trim().split(/\s*\n\s*/);
    const options = lines.map((line) => line.replace(/^\*\s*/, ""));
    const answers = options.filter((_, i) => lines[i].startsWith("*"));
    if (answers.length !== 1) throw createFieldError("questions", `Mark exactly one option of "${question}" with a leading *.`);
    return { text: question, options, answer: answers[0] };
  });
}

function buildSettings({ pulls, design, groups, questions, recorded_parameters, ...others }) {
  return {
    ...Object.fromEntries(Object.entries(others).filter(([name, value]) => value !== "" || name === "name")),
    design: { pulls: Number(pulls), ...parseJsonObject("design", design) },
    groups: parseJsonObject("groups", groups),
    questions: parseQuestions(questions),
    recorded_parameters: recorded_parameters.split(/[\s,]+/).filter(Boolean),
  };
}

export function renderStudyForm() {
  const createTextarea = (rows, placeholder = "") => h("textarea", { rows, placeholder });
  const inputs = {
    name: h("input"),
    pulls: h("input", { type: "number", value: 24, min: 1 }),
    repeats: h("input", { type: "number", value: 2, min: 1 }),
    welcome: createTextarea(3),
    consent: createTextarea(4),
    debrief: createTextarea(3),
    recorded_parameters: h("input", { placeholder: "none; for Prolific, PROLIFIC_PID" }),
    completion_code: h("input", { placeholder: "each player's own id" }),
    bonus_per_mineral: h("input", { type: "number", min: 0, step: "any", placeholder: "0" }),
    completion_url: h("input", { type: "url" }),
    screen_out_url: h("input", { type: "url" }),
    decline_url: h("input", { type: "url" }),
    questions: createTextarea(6, "What does a green gem mark?\n* A mineral\nA miss"),
    max_attempts: h("input", { type: "number", value: 2, min: 1 }),
    design: createTextarea(3, '{"arms": 4, "blocks": ["play-play", "watch-play"], "teachers": {"expert": 48}, "rewards_seen": false}'),
    groups: createTextarea(3, '{"seen": {}, "hidden": {"design": {"rewards_seen": false}, "instructions": "Text for this group."}}'),
  };
  const getValues = () => Object.fromEntries(Object.entries(inputs).map(([name, input]) => [name, input.value]));
  const createStudy = async () => {
    const study = await postOnce("studies", buildSettings(getValues()));
    drafts.save(DRAFT_NAME, null);
    location.hash = url`#/studies/${study.id}`;
  };
  const defaults = getValues();
  for (const [name, input] of Object.entries(inputs)) input.value = drafts.load(DRAFT_NAME)?.[name] ?? input.value;
  const renderFields = (labels) => h(".fields", Object.entries(labels).map(([name, label]) => formField(label, inputs[name], inputs[name].type === "textarea" ? ".wide" : "")));
  const renderSection = (title, labels) => {
    const open = Object.keys(labels).some((name) => inputs[name].value !== defaults[name]);
    return h("details", { open }, h("summary", title), renderFields(labels));
  };
  const form = card(
    "New study",
    h("p.muted", "People mine asteroids, and watch others do so. Unless you change it, the design is the paper's: twelve asteroids, and five conditions in random order."),
    renderFields({ name: "Name", pulls: "Shots in a game", repeats: "Times through each condition", welcome: "Your text for the first screen" }),
    renderSection("Consent and debrief", { consent: "Consent text, which a participant agrees to or declines", debrief: "Debrief, shown after the last shot" }),
    renderSection("Prolific, or another platform", {
      recorded_parameters: "Link parameters to store, id first",
      completion_code: "Completion code",
      bonus_per_mineral: "Bonus for each mineral",
      completion_url: "URL after finishing",
      screen_out_url: "URL after failing the check",
      decline_url: "URL after declining",
    }),
    renderSection("Comprehension check", { questions: "Questions, with a blank line between them. Put each option on its own line, and * before the correct one", max_attempts: "Attempts allowed" }),
    renderSection("Another design", { design: "As JSON, with the fields of a bandit job's design", groups: "Between-subject groups, as JSON" }),
    actionButton("Create the study", () => withFieldErrors(inputs, createStudy), "primary"),
  );
  form.oninput = () => drafts.save(DRAFT_NAME, getValues());
  return form;
}
