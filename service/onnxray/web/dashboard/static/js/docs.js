import { csrfHeader } from "./requests.js";

const reference = document.getElementById("reference");

SwaggerUIBundle({
  domNode: reference,
  url: reference.dataset.spec,
  deepLinking: true,
  defaultModelsExpandDepth: 0,
  validatorUrl: null, // Its default is a service on the internet.
  requestInterceptor(request) {
    if (request.method && request.method !== "GET" && csrfHeader["X-CSRF-Token"]) Object.assign(request.headers, csrfHeader);
    return request;
  },
});
