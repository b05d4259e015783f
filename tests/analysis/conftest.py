import pytest

from tests.support.checked import checked_report


@pytest.fixture
def report_of(tmp_path):
    """Analyse a ModelProto or its bytes, with `files` written beside it."""

    def analyse(source, dims=None, *, files=None, **options):
        content = source if isinstance(source, bytes) else source.SerializeToString()
        for name, data in {"model.onnx": content, **(files or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(data)
        return checked_report(tmp_path / "model.onnx", dims, **options)

    return analyse
