// Formatters and UI components shared by the views.

import { get, session } from "./api.js";
import { h, renderIfChanged, setChildren } from "./dom.js";

const MAX_LISTED_NAMES = 40;

export const formatNumber = (value) => value.toLocaleString("en", Math.abs(value) < 1000 ? { maximumSignificantDigits: 4 } : { maximumFractionDigits: 0 });
export const formatCount = (amount, noun) => `${formatNumber(amount)} ${noun}${amount === 1 ? "" : "s"}`;
export const formatDateTime = (time) => new Date(time).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });
export const formatBytes = (bytes) => (bytes < 2 ** 30 ? `${(bytes / 2 ** 20).toFixed(1)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`);

/** Lists `names`, and elides the middle of a long list. */
export function formatNames(names, noun) {
  if (names.length <= MAX_LISTED_NAMES) return names.join(", ");
  return `${names.slice(0, MAX_LISTED_NAMES - 1).join(", ")} … ${names.at(-1)} (${formatCount(names.length, noun)})`;
}

/** The service's messages start in lower case, and have no full stop. */
export const formatSentence = (message) => message.replace(/^[a-z]+\b(?![:._])/, (word) => word[0].toUpperCase() + word.slice(1)).replace(/[^.?!]$/, "$&.");

export function formatDuration(seconds) {
  if (seconds < 90) return `${seconds < 10 ? seconds.toFixed(1) : Math.round(seconds)} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export const link = (href, text) => h("a", { href }, text);
export const card = (title, ...content) => h("section.card", title && h("h2", title), content);
export const badge = (state) => h(`span.badge.${state}`, state.replace("_", " "));
export const progressBar = (value, ariaLabel) => h("progress", { value, ariaLabel });
export const emptyState = (title, text, ...extraContent) => h(".empty", h("h2", title), text && h("p", text), extraContent);
export const statGrid = (entries) => h(".figures", Object.entries(entries).map(([name, value]) => value != null && h("div", name, h("b", value))));
export const jsonDetails = (title, value) => card(null, h("details", h("summary", title), h("pre", { tabIndex: 0 }, JSON.stringify(value, null, 2))));

export function header(title, subtitle, ...actions) {
  document.title = `${title} · watchlearn`;
  return h("header", h("div", h("h1", title), subtitle && h("p", subtitle)), h(".row", actions));
}

/**
 * A heading that starts with "~" marks a column that is hidden on narrow screens, and one that starts
 * with "!" is only for screen readers. `keys` identify the rows of a table that is rendered again.
 * `sorting` is { heading, order, sortableHeadings, onSort }.
 */
export function table(headings, rows, { className = "", keys, sorting } = {}) {
  const renderCell = (tag, i, ...content) => h(headings[i].startsWith("~") ? `${tag}.wide-only` : tag, ...content);
  const renderHeading = (heading, i) => {
    const text = heading.replace(/^[~!]/, "");
    if (!sorting?.sortableHeadings.includes(heading)) return renderCell("th", i, heading.startsWith("!") ? h("span.visually-hidden", text) : text);
    const button = h("button", { type: "button", key: heading, onclick: () => sorting.onSort(heading) }, text);
    return renderCell("th", i, { ariaSort: heading === sorting.heading ? sorting.order : null }, button);
  };
  const body = rows.map((row, rowIndex) => h("tr", { key: keys?.[rowIndex] }, row.map((content, i) => renderCell("td", i, content))));
  return h(".scroll", { tabIndex: 0 }, h(`table${className}`, h("thead", h("tr", headings.map(renderHeading))), h("tbody", body)));
}

/** A button that ignores clicks while `handler` runs, and shows any error next to it. */
export function actionButton(label, handler, className) {
  const problem = h("span.problem", { role: "alert" });
  const onclick = async () => {
    if (button.ariaDisabled) return;
    button.ariaDisabled = "true"; // `disabled` would drop the focus.
    setChildren(problem);
    try {
      await handler();
    } catch (error) {
      setChildren(problem, formatSentence(error.message), error.isUnavailable && " Try again in a moment.");
    }
    button.ariaDisabled = null;
  };
  const button = h(className ? `button.${className}` : "button", { type: "button", onclick }, label);
  return h("span.row", { key: label, ownsState: true }, button, problem);
}

/** An `actionButton` that a read-only user does not get. */
export const writeButton = (...options) => session.canWrite && actionButton(...options);

export function deleteButton(question, handler, redirectHash) {
  const confirmAndDelete = async () => {
    if (!confirm(question)) return;
    await handler();
    location.hash = redirectHash;
  };
  return writeButton("Delete", confirmAndDelete, "danger");
}

export const formField = (label, input, className = "") => h(`label.field${className}`, label, input, h("span.problem.small"));
export const checkboxField = (label, input) => h("label.checkbox", input, h("span", label), h("span.problem.small"));

/** Matches "design.pulls" to the input `pulls`, and "groups.a.design" to `groups`. */
function findInputName(inputs, field) {
  const parts = field.replace(/^(body|query)\./, "").split(".");
  return parts.slice(0, 2).findLast((part) => Object.hasOwn(inputs, part));
}

/** Runs `handler`, and shows each problem of an ApiError under the matching input. Rethrows if any has no match. */
export async function withFieldErrors(inputs, handler) {
  const setFieldError = (input, message) => {
    input.ariaInvalid = message ? "true" : null;
    setChildren(input.parentNode.lastChild, message);
    if (message) input.closest("details")?.setAttribute("open", "");
  };
  Object.values(inputs).forEach((input) => setFieldError(input));
  try {
    await handler();
  } catch (error) {
    const matchedNames = (error.problems ?? []).map((problem) => {
      const name = findInputName(inputs, problem.field);
      if (name) setFieldError(inputs[name], problem.message);
      return name;
    });
    inputs[matchedNames.find(Boolean)]?.focus();
    if (!matchedNames.length || matchedNames.includes(undefined)) throw error;
  }
}

/** A cursor-paginated list that polls only its current page. `render` shows the last response again. */
export function pagedList(page, path, renderItems, renderEmpty, intervalMs = 1000) {
  const [element, cursors] = [h("section.card"), []];
  let [response, requestCount, shownRequest] = [null, 0, 0];
  const createPageHandler = (updateCursors) => () => {
    updateCursors();
    return refresh();
  };
  const render = (viewState) =>
    renderIfChanged(element, [response, cursors, viewState], () => [
      response.items.length ? renderItems(response.items) : renderEmpty(),
      h(
        ".row",
        { key: "pages" },
        cursors.length > 0 && actionButton("Newer", createPageHandler(() => cursors.pop())),
        response.next && actionButton("Older", createPageHandler(() => cursors.push(response.next))),
      ),
    ]);
  const refresh = async () => {
    const [cursor, request] = [cursors.at(-1), ++requestCount];
    const reply = await get(cursor ? `${path}${path.includes("?") ? "&" : "?"}cursor=${cursor}` : path);
    if (cursor !== cursors.at(-1) || request < shownRequest) return;
    [response, shownRequest] = [reply, request];
    render();
  };
  page.poll(intervalMs, refresh);
  return { element, refresh, render };
}

/** Mutually exclusive buttons. `onSelect` is called immediately with `initialIndex`. */
export function toggleGroup(labels, onSelect, initialIndex = 0) {
  const select = (selectedIndex) => {
    buttons.forEach((button, i) => (button.ariaPressed = String(i === selectedIndex)));
    onSelect(selectedIndex);
  };
  const buttons = labels.map((label, i) => h("button", { type: "button", onclick: () => select(i) }, label));
  select(initialIndex);
  return h(".row", buttons);
}
