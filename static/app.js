// Behaviours that `data-` attributes enable. docs/interface.md lists them.
// Listeners are on the document, so they also apply to elements that htmx swaps in.
"use strict";

function on(type, selector, handler, options) {
  const listener = (event) => {
    const element = event.target.closest?.(selector);
    if (element) handler(element, event);
  };
  document.addEventListener(type, listener, options);
}

let toastTimer;
function showToast(text) {
  const element = document.getElementById("toast");
  element.textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (element.textContent = ""), 5000);
}

on("click", "[data-copy]", async (button) => {
  const source = document.querySelector(button.dataset.copy);
  // A highlight's screen reader label is not part of the text.
  const clone = source.cloneNode(true);
  clone.querySelectorAll(".sr-only").forEach((note) => note.remove());
  try {
    await navigator.clipboard.writeText(source.value ?? clone.textContent);
    showToast("Copied");
  } catch {
    // The Clipboard API is unavailable over plain HTTP, except on localhost.
    source.select ? source.select() : getSelection().selectAllChildren(source);
    showToast("Selected. Press Ctrl+C or ⌘C to copy.");
  }
});

// Lets a link outside a form submit it, by clicking one of its buttons.
on("click", "a[data-click-target]", (link, event) => {
  event.preventDefault();
  document.querySelector(link.dataset.clickTarget).click();
});

function confirmAction(element, event) {
  if (confirm(element.dataset.confirm)) return;
  event.preventDefault();
  event.stopImmediatePropagation();
}
// In the capture phase, so that htmx never receives a cancelled event.
on("submit", "form[data-confirm]", confirmAction, true);
on("click", "[data-confirm]:not(form)", confirmAction, true);

on("change", "[data-autosubmit]", (_, event) => event.target.form.requestSubmit());
// The back-forward cache restores the changed filter, which no longer matches the list.
addEventListener("pageshow", ({ persisted }) => {
  if (persisted) for (const form of document.querySelectorAll("form[data-autosubmit]")) form.reset();
});

// Arrow keys change a closed <select> at once, so a stored value is saved only by its button.
on("change", "form[data-save-when-changed]", (form) => form.classList.add("changed"));

function dispatchEdit(field) {
  for (const type of ["input", "change"]) field.dispatchEvent(new Event(type, { bubbles: true }));
}

// Input entered while the scripts were loading had no listeners, so its events are dispatched again.
document.addEventListener("DOMContentLoaded", () => {
  // htmx would otherwise add its listeners in a later task.
  htmx.initialize();
  const getFields = (form) => [...form.querySelectorAll("input, select, textarea")];
  for (const form of document.forms) {
    const initialForm = form.cloneNode(true);
    initialForm.reset();
    const initialFields = getFields(initialForm);
    getFields(form).forEach((field, index) => {
      if (field.value !== initialFields[index].value || field.checked !== initialFields[index].checked) dispatchEdit(field);
    });
  }
});

// A polled panel is not swapped while it contains the selection or the keyboard focus.
function prepareOutOfBandSwap({ target, fragment }) {
  const selection = getSelection();
  const hasSelection = !selection.isCollapsed && target.contains(selection.anchorNode);
  const isInUse = hasSelection || target.querySelector(":focus-visible");
  const isPaused = target.toggleAttribute("data-paused", Boolean(isInUse && document.getElementById("poll")));
  if (!isPaused) copyOpenState(target, fragment);
  return !isPaused;
}
document.addEventListener("htmx:before:swap", ({ detail: { tasks } }) => {
  tasks.splice(0, tasks.length, ...tasks.filter((task) => task.type !== "oob" || prepareOutOfBandSwap(task)));
});

// Keeps each <details> open or closed across a swap. The key ignores counts, which may have changed.
function copyOpenState(oldPanel, newPanel) {
  const getKey = (details) => details.id || details.firstElementChild.textContent.replace(/[\d,]+|s\b/g, "");
  const states = new Map([...oldPanel.querySelectorAll("details")].map((details) => [getKey(details), details.open]));
  for (const details of newPanel.querySelectorAll("details")) details.open = states.get(getKey(details)) ?? details.open;
}

// The server omits the rows from a poll's response if this ETag still matches.
on("htmx:config:request", "#poll", (_, { detail: { ctx } }) => {
  ctx.request.headers["X-Rows-Etag"] = document.querySelector("[data-rows-etag]")?.dataset.rowsEtag ?? "";
});

// The server performs equal submissions of a form once. A deliberate repeat gets a new
// `submission_id`: after Back or Forward, or after an htmx form's response has been seen.
const DOUBLE_CLICK_MS = 500;
let submissionId = performance.getEntriesByType("navigation")[0]?.type === "back_forward" ? Date.now() : null;
let respondedAt = Infinity;
addEventListener("pageshow", ({ persisted }) => {
  if (persisted) submissionId = Date.now();
});
on("formdata", "form[method=post]", (_, { formData }) => {
  if (submissionId) formData.set("submission_id", submissionId);
});
const isSubmission = (ctx) => ctx.sourceElement.matches("form[hx-post]");
document.addEventListener("htmx:config:request", ({ detail: { ctx } }) => {
  // Any other request only reads. Without the token it is not deduplicated, and no URL contains it.
  if (!isSubmission(ctx)) return ctx.request.body.delete("csrfmiddlewaretoken");
  if (performance.now() - respondedAt > DOUBLE_CLICK_MS) submissionId = Date.now();
  respondedAt = Infinity;
  if (submissionId) ctx.request.body.set("submission_id", submissionId);
});
document.addEventListener("htmx:before:response", ({ detail: { ctx } }) => {
  if (isSubmission(ctx)) respondedAt = performance.now();
});

const TEXT_INPUT_SELECTOR = "textarea, select, [contenteditable], input:not([type=radio], [type=checkbox])";

document.addEventListener("keydown", (event) => {
  if (event.isComposing || event.defaultPrevented || !event.key) return;
  if (event.key === "Escape") {
    const menu = document.querySelector("details.menu[open]");
    menu?.removeAttribute("open");
    if (menu) menu.querySelector("summary").focus();
    else if (event.target.matches(TEXT_INPUT_SELECTOR)) event.target.blur();
    return;
  }
  // Many layouts need AltGr or Option to type brackets.
  const isSymbol = /^[^a-z0-9]$/i.test(event.key);
  if (event.altKey && !isSymbol) return;
  const hasModifier = event.metaKey || (event.ctrlKey && !event.altKey);
  if (!hasModifier && event.target.matches(TEXT_INPUT_SELECTOR)) return;
  const name = CSS.escape((hasModifier ? "Mod+" : "") + event.key);
  const element = [...document.querySelectorAll(`[data-key~="${name}"]`)].find(
    (candidate) => !candidate.disabled && candidate.checkVisibility(),
  );
  // A repeating key may follow links, but never clicks a button twice.
  if (!element || (event.repeat && !element.matches("a"))) return;
  event.preventDefault();
  element.focus();
  if (!element.matches(TEXT_INPUT_SELECTOR)) element.click();
});

for (const type of ["click", "focusin"]) {
  document.addEventListener(type, (event) => {
    for (const menu of document.querySelectorAll("details.menu[open]")) {
      // Safari gives a clicked link's focus to <main>, which contains the menu.
      const isOutside = !menu.contains(event.target);
      if (isOutside && (type === "click" || !event.target.contains(menu))) menu.open = false;
    }
  });
}

on("click", "tr", (row, event) => {
  const link = row.querySelector("a[data-row-link]");
  const control = event.target.closest("a, button, input, select, label, summary");
  if (!link || control || !getSelection().isCollapsed) return;
  if (event.ctrlKey || event.metaKey) open(link.href);
  else link.click();
});

// Returns the panels that a request refreshes: its `data-refreshes`, its target, or else the page.
function getPanels({ sourceElement, target }) {
  if (sourceElement.dataset.refreshes) return [...document.querySelectorAll(sourceElement.dataset.refreshes)];
  return [target.matches("[hidden], input, select, textarea") ? document.querySelector("main") : target];
}

const staleNotices = new WeakMap();

function clearStale({ sourceElement }) {
  staleNotices.get(sourceElement)?.forEach((notice) => notice.remove());
  staleNotices.delete(sourceElement);
}

function markStale(ctx, reason) {
  const { sourceElement: source, request: { method } } = ctx;
  const getText = (panel) => `${panel.dataset.staleText ?? "Not updated, so this may be out of date."} ${reason}`;
  const panels = getPanels(ctx);
  // A failing poll must not announce the same notice every second.
  const [previous] = staleNotices.get(source) ?? [];
  if (previous?.isConnected && previous.firstElementChild.textContent === getText(panels[0])) return;
  clearStale(ctx);
  const notices = panels.map((panel) => {
    const notice = document.getElementById("stale-notice").content.firstElementChild.cloneNode(true);
    const button = notice.querySelector("button");
    notice.firstElementChild.textContent = getText(panel);
    button.addEventListener("click", () => htmx.ajax(method, source.getAttribute(`hx-${method}`), { source }));
    // A form has its own button, whose name and value a retry would omit.
    if (isSubmission(ctx)) button.remove();
    if (panel.dataset.staleText) panel.replaceChildren(notice);
    else panel.prepend(notice);
    if (source.matches("form")) notice.scrollIntoView({ block: "nearest" });
    return notice;
  });
  staleNotices.set(source, notices);
}

document.addEventListener("htmx:before:response", (event) => {
  const { ctx } = event.detail;
  const { status } = ctx.response;
  // Otherwise htmx would swap in the error page.
  if (status >= 400) event.preventDefault();
  if (status === 403) markStale(ctx, "The request was not allowed. Reload the page.");
  else if (status >= 400) markStale(ctx, `The request failed (HTTP ${status}).`);
  // The user may cancel the navigation to the sign-in page.
  else if (ctx.hx.redirect && ctx.sourceElement.dataset.refreshes) markStale(ctx, "Sign in again.");
  else clearStale(ctx);
});
document.addEventListener("htmx:error", ({ detail: { ctx } }) => {
  if (ctx) markStale(ctx, "The server is not responding.");
});
// A poll that never gets a response would block every later one.
const POLL_TIMEOUT_MS = 30_000;
on("htmx:config:request", "[hx-trigger^=every]", (source, { detail: { ctx } }) => {
  if (ctx.sourceElement === source) ctx.request.timeout = POLL_TIMEOUT_MS;
});

// A scrollable element must be focusable, and only the layout shows which elements overflow.
function makeScrollersFocusable() {
  for (const element of document.querySelectorAll(".table, .code, .scroll")) {
    if (element.scrollWidth > element.clientWidth || element.scrollHeight > element.clientHeight) element.tabIndex = 0;
  }
}
document.addEventListener("htmx:after:settle", makeScrollersFocusable);
document.addEventListener("toggle", makeScrollersFocusable, true);
addEventListener("resize", makeScrollersFocusable);
makeScrollersFocusable();

// On hover, because loading the locale's formats would delay a page's first paint.
on("pointerover", "time[datetime]", (time) => {
  const style = { dateStyle: "medium", timeStyle: "long" };
  time.title = new Date(time.dateTime).toLocaleString(undefined, style);
});

const secretNotice = document.querySelector("[data-replace-url]");
if (secretNotice) history.replaceState(null, "", secretNotice.dataset.replaceUrl);
document.querySelector("[aria-invalid=true]")?.focus();

// Without the Navigation API, htmx would also reload on Back from a link to a fragment of this page.
const getCurrentPath = () => location.pathname + location.search;
let renderedPath = getCurrentPath();
document.addEventListener("htmx:after:history:update", () => (renderedPath = getCurrentPath()));
document.addEventListener("htmx:before:history:restore", (event) => {
  if (event.detail.path === renderedPath) event.preventDefault();
});

// Clicking a heat map's highlight expands its claim. The expanded claim's text is outlined.
on("click", ".heat-map .answer a[href^='#']", (link, event) => {
  event.preventDefault();
  const claim = document.getElementById(link.hash.slice(1));
  claim.open = true;
  claim.querySelector("summary").focus({ preventScroll: true });
  claim.scrollIntoView({ block: "nearest" });
});
function outlineClaims() {
  for (const map of document.querySelectorAll(".heat-map")) {
    const links = map.querySelector("details[open]")?.dataset.links.split(" ") ?? [];
    for (const link of map.querySelectorAll(".answer a[href^='#']")) {
      link.ariaCurrent = links.includes(link.hash) ? "true" : null;
    }
  }
}
on("toggle", ".heat-map details", outlineClaims, true);
document.addEventListener("htmx:after:settle", outlineClaims);
outlineClaims();
