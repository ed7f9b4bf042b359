// The review page: keyboard rating, drafts and renewal of the review lock.
"use strict";

(() => {
  const form = document.getElementById("review-form");
  if (!form) return;
  const dimensions = [...form.querySelectorAll("[data-dimension]")];
  const correction = form.elements.correction;
  const fields = [...form.querySelectorAll("textarea, [type=radio], [type=checkbox]")];
  const isText = (field) => field.matches("textarea");
  const getRating = (dimension) => dimension.querySelector("[type=radio]:checked");
  const isComplete = (dimension) => getRating(dimension) && dimension.querySelector("textarea").value.trim();

  // The latest drafts are kept after submission, so that Undo can restore one.
  const STORAGE_KEY = "review-drafts";
  const drafts = new Map(JSON.parse(sessionStorage.getItem(STORAGE_KEY) ?? "[]"));
  const getFieldKey = (field) => (isText(field) ? field.name : `${field.name}=${field.value}`);

  function saveDraft() {
    const values = fields.map((field) => [getFieldKey(field), isText(field) ? field.value : field.checked]);
    drafts.delete(form.dataset.draft);
    drafts.set(form.dataset.draft, Object.fromEntries(values));
    try {
      sessionStorage.setItem(STORAGE_KEY, JSON.stringify([...drafts].slice(-20)));
    } catch {
      showToast("This draft is too long to be kept through a reload.");
    }
  }

  const draft = drafts.get(form.dataset.draft) ?? {};
  for (const field of fields) {
    if (getFieldKey(field) in draft) field[isText(field) ? "value" : "checked"] = draft[getFieldKey(field)];
  }
  if (correction.value) correction.closest("details").open = true;
  form.addEventListener("input", saveDraft);

  let current;
  function setCurrentDimension(dimension) {
    current?.removeAttribute("data-current");
    current = dimension;
    current.setAttribute("data-current", "");
  }
  setCurrentDimension(dimensions.find((dimension) => !isComplete(dimension)) ?? dimensions[0]);
  for (const dimension of dimensions) dimension.addEventListener("focusin", () => setCurrentDimension(dimension));

  function focusNextOrSubmit() {
    const index = dimensions.indexOf(current);
    const next = [...dimensions.slice(index), ...dimensions].find((dimension) => !isComplete(dimension));
    if (next) next.querySelector(getRating(next) ? "textarea" : "[type=radio]").focus();
    else if (!("settlement" in form.dataset)) form.requestSubmit();
    else showToast("Press Ctrl+Enter or the button to settle the split.");
  }

  // Set while the focus has followed a rating into an empty rationale, where a digit corrects it.
  let lastRating = null;
  function focusRationale(dimension) {
    const rationale = dimension.querySelector("textarea");
    rationale.focus();
    lastRating = rationale.value ? null : { option: getRating(dimension), digits: "", rationale };
  }
  for (const type of ["focusout", "pointerdown", "beforeinput"]) {
    form.addEventListener(type, () => (lastRating = null));
  }

  // Digits that were taken as a correction, until the word that follows them is complete.
  let ambiguousRating = null;
  const NUMBER_SUFFIX = /^(st|nd|rd|th|x+|[dhkms]|ms|min|sec|[ap]m|[kmgt]b|k[gm]|[cm]m|mg|ml|px|fa)$/i;
  function restoreDigits({ option, digits, rationale }) {
    rationale.value = digits + rationale.value;
    option.click();
    saveDraft();
  }
  function resolveDigits() {
    const pending = ambiguousRating;
    ambiguousRating = null;
    if (pending && NUMBER_SUFFIX.test(pending.rationale.value)) restoreDigits(pending);
  }
  form.addEventListener("focusout", resolveDigits);

  // Arrow keys also click a radio button, with a `detail` of 0, and must keep the focus.
  form.addEventListener("click", ({ target, detail }) => {
    if (detail && target.matches("[type=radio]")) focusRationale(target.closest("[data-dimension]"));
  });

  function handleCharacter(event) {
    const { key, target } = event;
    const option = /^[1-5]$/.test(key) && current.querySelector(`[type=radio][value="${key}"]`);
    if (option && (lastRating || !target.matches(TEXT_INPUT_SELECTOR))) {
      event.preventDefault();
      option.click();
      if (lastRating) lastRating.digits += key;
      else focusRationale(current);
    } else if (lastRating) {
      // Digits began the text if no letter follows ("3 errors"), or only a suffix does ("3rd").
      if (lastRating.digits && /\p{L}/u.test(key)) ambiguousRating = lastRating;
      else if (lastRating.digits) restoreDigits(lastRating);
      lastRating = null;
    } else if (target.matches("[type=radio]") && key !== " " && getRating(current)) {
      // The character goes to the newly focused field, and no shortcut sees it.
      event.stopPropagation();
      current.querySelector("textarea").focus();
    }
  }

  function handleKey(event) {
    if (/^(\P{L}|Enter)$/u.test(event.key)) resolveDigits();
    if (event.isComposing || event.ctrlKey || event.metaKey || event.altKey) return;
    const target = event.target;
    if (event.key === "Enter") {
      const isRatingTarget = target.matches("body, main") || target.closest("[data-dimension]");
      if (!isRatingTarget || event.shiftKey) return;
      event.preventDefault();
      if (!event.repeat) focusNextOrSubmit();
    } else if (event.key?.length === 1) handleCharacter(event);
  }
  // In the capture phase, so that it runs before the shortcuts of app.js.
  document.addEventListener("keydown", handleKey, true);

  correction.closest("details").querySelector("summary").addEventListener("click", (event) => {
    const details = event.currentTarget.parentElement;
    if (details.open) return;
    event.preventDefault();
    details.open = true;
    correction.focus();
  });

  form.querySelector("[data-copy-answer]").addEventListener("click", () => {
    const answer = [...document.querySelectorAll("[data-answer]")].at(-1)?.cloneNode(true);
    answer?.querySelectorAll(".sr-only").forEach((note) => note.remove());
    correction.value += answer?.textContent ?? "";
    correction.focus();
    saveDraft();
  });

  // Only user activity renews the lock, so the answer in an idle tab returns to the queue.
  let renewedAt = Date.now();
  function renewLock() {
    if (Date.now() - renewedAt < 60_000) return;
    renewedAt = Date.now();
    const headers = { "X-CSRFToken": form.elements.csrfmiddlewaretoken.value };
    fetch(form.dataset.lockUrl, { method: "POST", headers }).catch(() => {});
  }
  for (const type of ["keydown", "pointerdown", "scroll"]) document.addEventListener(type, renewLock, true);
})();
