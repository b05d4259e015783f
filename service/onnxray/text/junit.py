"""A JUnit report, as CI systems read it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple
from xml.etree import ElementTree

from onnxray.text.blocks import one_line

_NOT_XML = re.compile("[\ufffe\uffff]")


class JunitCase(NamedTuple):
    name: str
    status: str  # Anything but "failed" and "skipped" passes.
    message: str
    causes: Sequence[str] = ()


def to_junit(subject: str, cases: Sequence[JunitCase], summary: Sequence[str]) -> str:
    """Returns one test suite, named after `subject`, which is MODEL@VERSION."""
    statuses = [case.status for case in cases]
    counts = {
        "tests": str(len(cases)),
        "failures": str(statuses.count("failed")),
        "errors": "0",
        "skipped": str(statuses.count("skipped")),
    }
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", counts, name=_xml_text(subject))
    # Without the version, so that a CI system can follow one rule from build to build.
    classname = _xml_text(f"onnxray.{subject.partition('@')[0]}")
    for case in cases:
        element = ElementTree.SubElement(suite, "testcase", classname=classname, name=_xml_text(case.name))
        message = _xml_text(case.message)
        text = "\n".join([message, *(f"- {_xml_text(cause)}" for cause in case.causes)])
        if case.status in ("failed", "skipped"):
            tag = "failure" if case.status == "failed" else "skipped"
            ElementTree.SubElement(element, tag, message=message).text = text
        else:
            ElementTree.SubElement(element, "system-out").text = f"{case.status}: {text}"
    ElementTree.SubElement(suite, "system-out").text = "\n".join(map(_xml_text, summary))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _xml_text(text: str) -> str:
    return _NOT_XML.sub("\ufffd", one_line(text))
