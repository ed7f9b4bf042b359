// The policy editor's line numbers, and its warning about unsaved text.
"use strict";

{
  const form = document.getElementById("draft");
  const editor = document.getElementById("definition");
  const gutter = editor.previousElementSibling;

  function renderLineNumbers() {
    const lines = editor.value.split("\n");
    const errorLines = new Set([...form.querySelectorAll("[data-line]")].map((link) => +link.dataset.line));
    editor.rows = Math.min(Math.max(lines.length + 1, 10), 30);
    editor.ariaInvalid = String(form.querySelector("[data-problems]") !== null);
    gutter.textContent = lines.map((_, index) => `${errorLines.has(index + 1) ? "● " : ""}${index + 1}`).join("\n");
    syncGutterScroll();
  }

  function syncGutterScroll() {
    gutter.scrollTop = editor.scrollTop;
  }

  // The line is not selected, so that the next key cannot replace it.
  function moveCaretToLine(line) {
    const lines = editor.value.split("\n").slice(0, line);
    const offset = lines.join("\n").length - lines.at(-1).trimStart().length;
    editor.setSelectionRange(offset, offset);
    editor.focus();
    editor.scrollTop = (line - 5) * parseFloat(getComputedStyle(editor).lineHeight);
  }

  editor.addEventListener("input", renderLineNumbers);
  editor.addEventListener("scroll", syncGutterScroll);
  form.addEventListener("htmx:after:swap", renderLineNumbers);
  on("click", "[data-line]", (link, event) => {
    event.preventDefault();
    moveCaretToLine(+link.dataset.line);
  });

  form.addEventListener("input", () => (form.dataset.unsaved = ""));
  form.addEventListener("submit", () => delete form.dataset.unsaved);
  addEventListener("beforeunload", (event) => {
    if ("unsaved" in form.dataset) event.preventDefault();
  });

  renderLineNumbers();
  if (editor.dataset.caretLine) moveCaretToLine(+editor.dataset.caretLine);
  if (/^#v\d+$/.test(location.hash)) document.querySelector(location.hash)?.setAttribute("open", "");
}
