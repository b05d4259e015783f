// Runs before the page is drawn, so that a chosen theme does not flash the other.
{
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)");
  const KEY = "onnxray.theme";
  let chosen = null;

  const apply = () => {
    root.dataset.theme = chosen ?? (system.matches ? "dark" : "light");
    root.classList.toggle("dark-mode", root.dataset.theme === "dark"); // Swagger UI's switch.
  };
  const withStorage = (use) => {
    try {
      return use(localStorage);
    } catch {
      return null; // The browser forbids storage, so a choice lasts for this page.
    }
  };

  chosen = withStorage((storage) => storage.getItem(KEY));
  apply();
  system.addEventListener("change", apply);
  document.addEventListener("click", (event) => {
    if (!event.target.closest("[data-theme-switch]")) return;
    chosen = root.dataset.theme === "dark" ? "light" : "dark";
    withStorage((storage) => storage.setItem(KEY, chosen));
    apply();
  });
}
