// The file field of the upload page.
"use strict";

{
  const field = document.getElementById("file");
  // Otherwise choosing the same file again, after correcting it, would not fire `change`.
  field.addEventListener("click", () => (field.value = ""));
  // In the capture phase, so that htmx finds the field invalid and does not send the file.
  const validateSize = ({ target }) => {
    if (target !== field) return;
    const isTooLarge = field.files[0]?.size > Number(field.dataset.maxBytes);
    field.setCustomValidity(isTooLarge ? "This file is over the limit of 100 MB. Split it." : "");
    if (isTooLarge) field.reportValidity();
  };
  document.addEventListener("change", validateSize, true);
}
