"""A real nginx with TLS, set up as docs/deployment.md says."""

import re
import socket
import subprocess

from tests.support.servers import ROOT, _Server, program

_CONFIGURATION = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    {temporary_folders}
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_certificate certificate.pem;
        ssl_certificate_key key.pem;
        {location}
    }}
}}
"""


class Nginx(_Server):
    """In front of the service at `upstream`. Its certificate signs itself."""

    def __init__(self, upstream, location=None):
        self._upstream, self._location = upstream, location

    def prepare(self):
        super().prepare()
        self._program = program("nginx")
        (location,) = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.DOTALL)
        location = self._location or location
        self.url = f"https://127.0.0.1:{self.port}{re.search(r'location (.*)/ ', location)[1]}"
        location, replaced = re.subn(r"http://127\.0\.0\.1:8000", self._upstream, location)
        assert replaced == location.count("proxy_pass") == 1
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        folders = " ".join(f"{kind}_temp_path {kind};" for kind in kinds)
        text = _CONFIGURATION.format(port=self.port, location=location, temporary_folders=folders)
        (self.folder / "nginx.conf").write_text(text)
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", "key.pem"]
        request = [program("openssl"), "req", "-x509", *key, "-subj", "/CN=test", "-out", "certificate.pem"]
        subprocess.run(request, cwd=self.folder, check=True, capture_output=True)

    def command(self):
        return [self._program, "-p", f"{self.folder}/", "-c", "nginx.conf", "-e", "stderr"]

    def answers(self):
        with socket.create_connection(("127.0.0.1", self.port), timeout=2):
            return True
