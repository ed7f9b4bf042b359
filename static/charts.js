// Each chart is one tab stop. Arrow keys move between its points, and the readout shows each label.
"use strict";

for (const chart of document.querySelectorAll(".trend:has(.plot)")) {
  const links = [...chart.querySelectorAll(".plot a")];
  const readout = chart.querySelector("[data-readout]");
  const defaultLabel = readout.textContent;
  const setTabStop = (tabStop) => links.forEach((link) => (link.tabIndex = link === tabStop ? 0 : -1));
  setTabStop(links.at(-1));

  for (const [index, link] of links.entries()) {
    const showLabel = () => (readout.textContent = link.getAttribute("aria-label"));
    const resetLabel = () => (readout.textContent = defaultLabel);
    link.addEventListener("pointerenter", showLabel);
    link.addEventListener("pointerleave", resetLabel);
    link.addEventListener("focus", showLabel);
    link.addEventListener("blur", resetLabel);
    link.addEventListener("keydown", (event) => {
      const indexByKey = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: links.length - 1 };
      const next = links[indexByKey[event.key]];
      if (!next || event.altKey || event.metaKey) return;
      event.preventDefault();
      setTabStop(next);
      next.focus();
    });
  }
}
