import re

import pytest

from onnxray.settings import Settings, SettingsError, misspelt_variables, variables
from tests.support.servers import ROOT


def test_the_manual_gives_every_setting_with_its_default():
    rows = re.findall(
        r"^\| `(ONNXRAY_\w+)` \| (?:`([^`]*)`)?", (ROOT / "docs/reference.md").read_text(), re.MULTILINE
    )
    assert sorted(name for name, _ in rows) == sorted(variables())
    assert vars(Settings.from_environment(dict(rows))) == vars(Settings())
    assert {name for name, default in rows if default} == {
        f"ONNXRAY_{name.upper()}" for name, value in vars(Settings()).items() if value not in (None, ())
    }


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("1000", 1000),
        ("2 MB", 2_000_000),
        ("1.5GiB", 3 << 29),
        ("8g", 8 * 10**9),
        ('"5kb"\r', 5000),
        ("", 64 << 30),
    ],
)
def test_sizes_as_people_write_them(text, size):
    assert Settings.from_environment({"ONNXRAY_MAX_UPLOAD_BYTES": text}).max_upload_bytes == size


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("MAX_UPLOAD_BYTES", "0"),
        ("MAX_FILES", "-1"),
        ("JOB_SECONDS", "nan"),
        ("AUTH", "no"),
        ("DATABASE_URL", "mysql://user:hunter2@host/db"),
        ("BROKER_URL", "localhost:6379"),
        ("PUBLIC_URL", "https://host:port/"),
    ],
)
def test_a_bad_value_names_its_variable_and_is_not_repeated(name, text):
    with pytest.raises(SettingsError, match=f"ONNXRAY_{name} must be") as caught:
        Settings.from_environment({f"ONNXRAY_{name}": text})
    assert "hunter2" not in str(caught.value)


def test_a_misspelt_variable_is_noticed():
    names = ["DATABSE_URL", "DATABASE_URL", "URL", "TOKEN", "SERVICE_HOST", "PORT_8000_TCP", "BENCH_DIR"]
    assert misspelt_variables({f"ONNXRAY_{name}": "x" for name in names}) == {
        "ONNXRAY_DATABSE_URL": "ONNXRAY_DATABASE_URL"
    }
