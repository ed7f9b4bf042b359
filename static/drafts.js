// Keeps unsaved input of every POST form in sessionStorage, and restores it when the page is next
// opened in this tab. docs/interface.md lists the attributes.
"use strict";

{
  const PREFIX = "draft:";
  const PENDING_KEY = `${PREFIX}pending`;
  const FORMS = "form[method=post]:not([data-draft])";
  // A <select> that loads other fields is navigation, not input.
  const FIELDS = "textarea, select:not([hx-get]), input:not([type=hidden], [type=password], [type=file])";
  const { user, method } = document.querySelector("main").dataset;
  const [navigationEntry] = performance.getEntriesByType("navigation");
  const readItem = (key) => JSON.parse(sessionStorage.getItem(key));
  // The submission that led to this page, if any.
  const pending = readItem(PENDING_KEY);
  sessionStorage.removeItem(PENDING_KEY);

  const isCheckable = (field) => field.matches("[type=radio], [type=checkbox]");
  const getFieldKey = (field) => (isCheckable(field) ? `${field.name}=${field.value}` : field.name);
  const readDraft = (key) => new Map(readItem(key)?.values);
  const getValue = (field) => (isCheckable(field) ? field.checked : field.value);
  const getFields = (form, selector) => [...form.querySelectorAll(selector)].filter((field) => field.name);

  function isEdited(field) {
    if (isCheckable(field)) return field.checked !== field.defaultChecked;
    if (!field.options) return field.value !== field.defaultValue;
    return field.selectedIndex !== Math.max([...field.options].findIndex((option) => option.defaultSelected), 0);
  }

  // The URL at which the form is opened. A POST to its `action` may have rendered it elsewhere.
  function getPageUrl(form) {
    if (method === "POST" && pending && form.hasAttribute("action")) return pending.pageUrl;
    const query = new URLSearchParams(location.search);
    for (const name of ["q", "page", "as"]) query.delete(name);
    return `${location.pathname}?${query}`;
  }

  // Forms that share a page and an action differ in a hidden field.
  function getDraftKey(form) {
    const action = new URL(form.getAttribute("action") ?? "", location.href).pathname;
    const hidden = getFields(form, "[type=hidden]:not([data-version], [name=csrfmiddlewaretoken], [name=next])");
    return PREFIX + JSON.stringify([user, getPageUrl(form), action, ...hidden.map(getValue)]);
  }

  // `isUnsaved` selects further fields, whose served values are not stored ones.
  function saveDraft(form, isUnsaved = () => false) {
    const key = getDraftKey(form);
    const draft = readDraft(key);
    for (const field of getFields(form, FIELDS)) {
      const isKept = isEdited(field) || isUnsaved(field) || draft.get(getFieldKey(field)) === getValue(field);
      if (isKept) draft.set(getFieldKey(field), getValue(field));
      else draft.delete(getFieldKey(field));
    }
    sessionStorage.removeItem(key);
    if (!draft.size) return;
    // The draft includes its base version, so that a later save still detects a conflict.
    const versions = getFields(form, "[data-version]").map((field) => [field.name, field.value]);
    const view = new URLSearchParams(location.search).get("as");
    try {
      sessionStorage.setItem(key, JSON.stringify({ values: [...draft], versions, view }));
    } catch {
      showToast("This input is too long to be kept if you leave the page.");
    }
  }

  // Fills in the unedited fields under `root`, and returns those that changed.
  function fillFields(root, draft) {
    const isDifferent = (field) => draft.has(getFieldKey(field)) && draft.get(getFieldKey(field)) !== getValue(field);
    const hasOption = (field) => !field.options || [...field.options].some(({ value }) => value === draft.get(field.name));
    const fields = getFields(root, FIELDS).filter(
      (field) => isDifferent(field) && hasOption(field) && !isEdited(field) && !field.matches(":disabled"),
    );
    for (const field of fields) {
      field[isCheckable(field) ? "checked" : "value"] = draft.get(getFieldKey(field));
      for (let details = field; (details = details.parentElement.closest("details")); ) details.open = true;
    }
    return fields;
  }

  function restoreDraft(form) {
    const saved = readItem(getDraftKey(form));
    if (!saved) return;
    const draft = new Map(saved.values);
    const url = new URL(location);
    // It was typed into another view of this page, which has other fields.
    if (saved.view !== url.searchParams.get("as") && !getFields(form, FIELDS).some((field) => draft.has(getFieldKey(field)))) {
      if (saved.view) url.searchParams.set("as", saved.view);
      else url.searchParams.delete("as");
      return location.replace(url);
    }
    const fields = fillFields(form, draft);
    // The page has these values already, so they must not be restored over later ones.
    const isStored = (field) => !isEdited(field) && !field.matches(":disabled");
    if (getFields(form, FIELDS).every(isStored)) sessionStorage.removeItem(getDraftKey(form));
    if (!fields.length) return;
    for (const [name, value] of saved.versions) form.elements[name].value = value;
    fields.forEach(dispatchEdit);
    const notice = document.getElementById("draft-notice").content.firstElementChild.cloneNode(true);
    notice.querySelector("button").addEventListener("click", () => {
      sessionStorage.removeItem(getDraftKey(form));
      location.replace(method === "POST" ? pending.pageUrl : location.pathname + location.search);
    });
    document.querySelector(".breadcrumbs").before(notice);
  }

  // The server rendered the submitted form again: with errors, a conflict or a result.
  function saveRerenderedDraft(form) {
    const submitted = readDraft(pending.draftKey);
    sessionStorage.removeItem(pending.draftKey);
    saveDraft(form, (field) => submitted.has(getFieldKey(field)) || field.closest("[data-unsaved]"));
  }

  function confirmReplacement(form, event) {
    const key = getDraftKey(document.querySelector(form.dataset.replacesDraft));
    if (!readItem(key) || confirm("Replace what you have typed?")) return sessionStorage.removeItem(key);
    event.preventDefault();
    event.stopImmediatePropagation();
  }

  function initializeDrafts() {
    const wasRedirected = navigationEntry?.redirectCount > 0 && !document.querySelector("[data-message=error]");
    if (pending && (wasRedirected || document.querySelector("[data-replace-url]"))) {
      sessionStorage.removeItem(pending.draftKey);
    }
    for (const form of document.querySelectorAll(FORMS)) {
      if (method === "POST" && getDraftKey(form) === pending?.draftKey) saveRerenderedDraft(form);
      else if (method !== "POST" || pending) restoreDraft(form);
    }
    for (const type of ["input", "change"]) on(type, FORMS, (form) => saveDraft(form));
    // Fields that a <select> loaded get the draft's values of the same names.
    on("htmx:after:settle", FORMS, (form, { target, detail }) => {
      if (detail.task.sourceElement.matches("select[hx-get]")) fillFields(target, readDraft(getDraftKey(form)));
    });
    on("submit", "form[data-replaces-draft]", confirmReplacement, true);
    on("submit", FORMS, (form, event) => {
      if (event.defaultPrevented) return;
      saveDraft(form);
      const submission = { draftKey: getDraftKey(form), pageUrl: getPageUrl(form) };
      sessionStorage.setItem(PENDING_KEY, JSON.stringify(submission));
    });
    on("click", `${FORMS} [data-discard-draft]`, (link) => sessionStorage.removeItem(getDraftKey(link.closest("form"))));
    on("submit", "form[data-discard-draft]", () => sessionStorage.clear());
  }

  // The sign-in page and error pages have no `user`, and leave drafts as they are.
  if (user) document.addEventListener("DOMContentLoaded", initializeDrafts);
}
