import msgspec
import pytest

from onnxray.report import ModelError
from tests.support.cases import CASES, EXACT_FINDINGS
from tests.support.checked import checked_report, codes


@pytest.mark.parametrize("name", CASES)
def test_awkward_file(name, tmp_path):
    case = CASES[name]()
    path = case.write(tmp_path)
    if case.expect["status"] == "failed":
        with pytest.raises(ModelError) as raised:
            checked_report(path)
        assert raised.value.code == case.expect["error.code"]
        return
    report = checked_report(path)
    expected = {key.removeprefix("summary."): value for key, value in case.expect.items() if "." in key}
    summary = msgspec.to_builtins(report.summary)
    assert {key: summary[key] for key in expected} == expected
    assert codes(report) & EXACT_FINDINGS == set(case.expect.get("findings", []))
