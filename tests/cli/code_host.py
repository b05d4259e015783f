"""A server on loopback with the comment routes of GitHub Enterprise and of GitLab, as their API docs give them."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

# A token, and who it writes as. A name with [bot] is an app's, which GitHub's /user does not serve.
ACCOUNTS = {
    "job": "github-actions[bot]",
    "fork": "github-actions[bot]",
    "app": "models[bot]",
    "personal": "build-account",
    "project": "project_7_bot",
}
_GITHUB = r"/api/v3/repos/ml/models/issues/(?:(?P<number>\d+)/comments|comments/(?P<id>\d+))"
_GITLAB = r"/api/v4/projects/7/merge_requests/(?P<number>\d+)/notes(?:/(?P<id>\d+))?"


@contextmanager
def serving(handler, tls=None):
    """Serves on a free loopback port, and gives that port."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


class QuietHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, document, **headers):
        content = json.dumps(document).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)


class CodeHost:
    def __init__(self):
        self.comments = []
        self.requests = []  # The method and path of each.
        self.loses_an_answer = False  # To the next new comment, which is stored all the same.
        self.moved_to = None
        self.rate_limits = {}  # By method and path, the status and headers of one refusal.

    def __enter__(self):
        host = self

        class Handler(QuietHandler):
            def serve(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, document, headers = host.respond(self.command, self.path, self.headers, body)
                self.answer(status, document, **headers)

            do_GET = do_POST = do_PATCH = do_PUT = serve

        self._serving = serving(Handler)
        self.url = f"http://127.0.0.1:{self._serving.__enter__()}"
        return self

    def __exit__(self, *error):
        self._serving.__exit__(*error)

    def github(self, token="job"):
        return {
            "GITHUB_API_URL": f"{self.url}/api/v3",
            "GITHUB_GRAPHQL_URL": f"{self.url}/api/graphql",
            "GITHUB_REPOSITORY": "ml/models",
            "GITHUB_TOKEN": token,
        }

    def gitlab(self, token="project"):
        """For a fork's pipeline, whose own project is not the merge request's."""
        projects = {"CI_PROJECT_ID": "8", "CI_MERGE_REQUEST_PROJECT_ID": "7"}
        return {
            "CI_API_V4_URL": f"{self.url}/api/v4",
            "CI_JOB_TOKEN": "job",
            "GITLAB_TOKEN": token,
            **projects,
        }

    def add(self, number, author, body):
        people = {"user": author and {"login": author}, "author": author and {"username": author}}
        self.comments.append({"id": len(self.comments) + 1, "number": number, "body": body, **people})
        return self.comments[-1]

    def bodies(self, number):
        return [comment["body"] for comment in self.comments if comment["number"] == number]

    def respond(self, method, target, headers, body):
        path, query = urlsplit(target).path, dict(parse_qsl(urlsplit(target).query))
        self.requests.append((method, path))
        if limit := self.rate_limits.pop((method, path), None):
            return limit[0], {"message": "You have exceeded a secondary rate limit."}, limit[1]
        if self.moved_to:
            return 307, {}, {"Location": self.moved_to + target}
        is_gitlab = path.startswith("/api/v4/")
        token = headers["PRIVATE-TOKEN"] if is_gitlab else headers["Authorization"].removeprefix("Bearer ")
        if token not in ACCOUNTS or not headers["User-Agent"]:
            return 401, {"message": "Bad credentials"}, {}
        name = ACCOUNTS[token]
        forbidden = 403, {"message": "Resource not accessible by integration"}, {}
        if path in ("/api/v3/user", "/api/v4/user"):
            return forbidden if name.endswith("[bot]") else (200, {"login": name, "username": name}, {})
        if (method, path) == ("POST", "/api/graphql"):
            return 200, {"data": {"viewer": {"login": name}}}, {}

        route = re.fullmatch(_GITLAB if is_gitlab else _GITHUB, path)
        edit = "PUT" if is_gitlab else "PATCH"
        if not route or method not in ((edit,) if route["id"] else ("GET", "POST")):
            return 404, {"message": "Not Found"}, {}
        if method == "GET":
            return self._page(int(route["number"]), query, is_gitlab)
        if token == "fork":
            return forbidden
        text = json.loads(body)["body"]
        if len(text) > (1_000_000 if is_gitlab else 65_536):
            return 422, {"message": "Body is too long"}, {}
        if method == edit:  # Whoever may write to a repository may edit anyone's comment.
            self.comments[int(route["id"]) - 1]["body"] = text
            return 200, self.comments[int(route["id"]) - 1], {}
        created = self.add(int(route["number"]), name, text)
        lost, self.loses_an_answer = self.loses_an_answer, False
        return (502, {}, {}) if lost else (201, created, {})

    def _page(self, number, query, is_gitlab):
        comments = [comment for comment in self.comments if comment["number"] == number]
        if is_gitlab and query.get("sort") != "asc":
            comments.reverse()
        size, page = min(int(query.get("per_page", 20)), 100), int(query.get("page", 1))
        link = {"Link": f'<{self.url}/not-to-be-followed>; rel="next"'} if page * size < len(comments) else {}
        return 200, comments[(page - 1) * size : page * size], link
