"""A model, or a bundle with one part, behind one interface, so that a test of history runs on both."""

from tests.service.samples import zipped
from tests.support.stack import ok, unique

KINDS = ("model", "bundle")


class Owner:
    def __init__(self, service, kind):
        self.service, self.kind, self.name = service, kind, unique()
        self.url = f"/{kind}s/{self.name}"
        # The model that holds its reports and samples.
        self.model = self.name if kind == "model" else f"{self.name}.net"

    def path(self, ref):
        return f"{self.url}/versions/{ref}"

    def rule(self, rule):
        """The name that its verdict gives this rule of a model."""
        return rule if self.kind == "model" else f"net:{rule}"

    def send(self, content, data=None, **params):
        if self.kind == "model":
            return self.service.send(self.name, content, data, **params)
        packed = zipped({"net.onnx": content, **(data or {})})
        return self.service.request("POST", f"{self.url}/versions", params=params, data=packed)

    def upload(self, content, data=None, **params):
        return ok(self.send(content, data, wait=120, **params), 200, 201)

    def summary(self, version):
        return (version if self.kind == "model" else version["parts"][0])["summary"]

    def request(self, method, path, **options):
        return self.service.request(method, self.url + path, **options)
