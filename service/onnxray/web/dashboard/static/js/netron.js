// Starts Netron on one model, with a host that keeps to this origin.

const settings = document.getElementById("start").dataset;
const beside = (file) => new URL(file, new URL(settings.browser, location.href)).href;
const [{ Host }, { View }] = await Promise.all([import(settings.browser), import(beside("view.js"))]);

class ClosedHost extends Host {
  // The original checks the release's age, looks up the user's country and starts telemetry.
  async view(view) {
    this._view = view;
  }

  event() {}

  exception(error) {
    console.error(error);
  }

  openURL() {}

  // A packaged Netron offers to report errors upstream.
  environment(name) {
    return name !== "packaged" && super.environment(name);
  }

  // The original also opens whatever the page's address names.
  async start() {
    await this._openModel(settings.model, "graph.onnx", settings.name);
  }

  async fetch() {
    throw new Error("Large weights are left out of this view.");
  }

  worker(id) {
    return new Worker(beside(`${id}.js`), { type: "module" });
  }

  _url(file) {
    return beside(file);
  }

  // The original adds a parameter, which the API would refuse.
  _fetch(...request) {
    return this._request(...request);
  }
}

await new View(new ClosedHost()).start();
