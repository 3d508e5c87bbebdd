// Unsubmitted input, kept in the browser until it is submitted or the user signs out.

const STORAGE_KEY = "watchlearn drafts";
const loadAll = () => JSON.parse(localStorage.getItem(STORAGE_KEY)) ?? {};

export const drafts = {
  load: (name) => loadAll()[name],

  /** A `value` of null deletes the draft. */
  save: (name, value) => localStorage.setItem(STORAGE_KEY, JSON.stringify({ ...loadAll(), [name]: value ?? undefined })),

  clear: () => localStorage.removeItem(STORAGE_KEY),
};
