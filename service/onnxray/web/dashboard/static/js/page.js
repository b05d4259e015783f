// What any page may hold: forms that call the API, text to copy, and parts that load later or change.

import "./forms.js";
import { keepCurrent, loadOnRequest } from "./refreshing.js";

async function copy(button) {
  const text = button.previousElementSibling;
  getSelection().selectAllChildren(text);
  // Over plain HTTP there is no clipboard, and the selection has to do.
  const copied = await navigator.clipboard?.writeText(text.textContent).then(() => true, () => false);
  button.textContent = copied ? "Copied" : "Selected";
}

document.addEventListener("click", ({ target }) => {
  if (target.matches("[data-copy]")) copy(target);
  if (target.matches("[data-on-request] > button")) {
    target.disabled = true;
    loadOnRequest(target.parentElement);
  }
});

document.querySelector(".tabs [aria-current]")?.scrollIntoView({ block: "nearest", inline: "center" });
keepCurrent();
