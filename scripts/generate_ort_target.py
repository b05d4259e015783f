"""Write the target `ort-cpu-RELEASE` from that wheel's kernel registry.

    python -m scripts.generate_ort_target 1.33

It also adds the wheel's operators to the table of names.
"""

import argparse
import json
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import Any

import onnx

from onnxray.report.base import DEFAULT_DOMAIN
from onnxray.report.dtypes import canonical_type
from onnxray.targets.catalog import DATA, OPERATOR_TABLE
from onnxray.targets.definition.parsing import one_per_line
from onnxray.targets.spec import ORT_CPU_PREFIX
from scripts.ort_failures import FAILURES
from scripts.ort_wheels import Wheel

Facts = dict[str, Any]
Types = dict[str, frozenset[str]]

OPEN_ENDED = 2**31 - 1
HIGHEST_PROBED = 60
OTHER_DOMAINS = ("ai.onnx.ml", "ai.onnx.training", "ai.onnx.preview", "ai.onnx.preview.training")
OTHER_DOMAINS += ("com.microsoft", "com.microsoft.nchwc")

CAVEATS = {
    f"{DEFAULT_DOMAIN}::StringNormalizer": "loads only where its locale, by default en_US.UTF-8, is installed"
}


def key_of(item: Facts) -> str:
    return f"{item['domain'] or DEFAULT_DOMAIN}::{item['name']}"


def loads(wheel: Wheel, models: Iterable[str]) -> list[bool]:
    with tempfile.TemporaryDirectory() as folder:
        paths = []
        for index, text in enumerate(models):
            paths.append(Path(folder, f"{index}.onnx"))
            onnx.save(onnx.parser.parse_model(text), paths[-1])
        return [error is None for error in wheel.load_errors(paths)]


def ceiling(wheel: Wheel, header: str) -> int | None:
    """The highest number that loads in the header's blank. Wheels hold schemas that they still refuse."""
    graph = " g (float[1] x) => (float[1] y) { y = Identity(x) }"
    numbers = range(1, HIGHEST_PROBED + 1)
    loaded = loads(wheel, (header.format(number) + graph for number in numbers))
    return None if loaded[-1] else max((n for n in numbers if loaded[n - 1]), default=0)


def failures(wheel: Wheel, highest: int) -> dict[str, list[Facts]]:
    tried = [failure for failure in FAILURES if failure.opset <= highest]
    models = (f'<ir_version: 8, opset_import: ["": {each.opset}]> g {each.example}' for each in tried)
    found = defaultdict(list)
    for failure, loaded in zip(tried, loads(wheel, models), strict=True):
        if not loaded:
            found[f"{DEFAULT_DOMAIN}::{failure.op_type}"].append(failure.entry)
    return found


def kernels_at(opset: int, kernels: list[Facts], schemas: list[Facts]) -> list[Types]:
    """A kernel is matched against the revision of the schema; "11 and later" matches only revision 11."""
    schema = max((s for s in schemas if s["since"] <= opset), key=lambda s: s["since"], default=None)
    if schema is None or schema["deprecated"]:
        return []
    found = []
    for kernel in kernels:
        start, end = kernel["versions"]
        if start == schema["since"] or start < schema["since"] <= end < OPEN_ENDED:
            named = sorted(kernel["types"].keys() & schema["type_parameters"])
            found.append({name: frozenset(map(type_name, kernel["types"][name])) for name in named})
    return merged(found)


def type_name(text: str) -> str:
    name = canonical_type(text)
    if name is None:
        raise SystemExit(f"Add the type {text} to onnxray/report/dtypes.py.")
    return name


def merged(kernels: list[Types]) -> list[Types]:
    """Join kernels that differ in one type parameter only."""
    kept: list[Types] = []
    for kernel in sorted(kernels, key=lambda types: [sorted(names) for names in types.values()]):
        for other in kept:
            if other.keys() == kernel.keys() and sum(other[name] != kernel[name] for name in kernel) <= 1:
                other.update({name: other[name] | kernel[name] for name in kernel})
                break
        else:
            kept.append(kernel)
    return kept if len(kept) == len(kernels) else merged(kept)


def entries(kernels: list[Facts], schemas: list[Facts], highest: int, caveat: str | None) -> list[Facts]:
    found = []
    for accepted, run in groupby(range(1, highest + 1), lambda opset: kernels_at(opset, kernels, schemas)):
        opsets = list(run)
        for types in accepted:
            entry: Facts = {"opsets": [opsets[0], opsets[-1] if opsets[-1] < highest else None]}
            if types:
                entry["types"] = {name: sorted(names) for name, names in types.items()}
            found.append(entry | ({"caveat": caveat} if caveat else {}))
    return found


def by_operator(items: Iterable[Facts]) -> dict[str, list[Facts]]:
    grouped = defaultdict(list)
    for item in items:
        grouped[key_of(item)].append(item)
    return grouped


def target_facts(release: str, wheel: Wheel, registry: Facts) -> Facts:
    highest = ceiling(wheel, '<ir_version: 8, opset_import: ["": {}]>')
    domains = {
        domain: ceiling(wheel, f'<ir_version: 8, opset_import: ["": 13, "{domain}": {{}}]>')
        for domain in OTHER_DOMAINS
    }
    tops = {DEFAULT_DOMAIN: highest, **domains}
    schemas = by_operator(registry["schemas"])
    ops = {
        key: entries(kernels, schemas[key], tops.get(key.partition("::")[0]) or 1, CAVEATS.get(key))
        for key, kernels in sorted(by_operator(registry["kernels"]).items())
    }
    return {
        "id": ORT_CPU_PREFIX + release,
        "title": f"ONNX Runtime {release}, CPU",
        "kind": "runtime",
        "version": registry["version"],
        "basis": "measured",
        "source": {"repo": "microsoft/onnxruntime", "package": f"PyPI onnxruntime {registry['version']}"},
        "caveats": ["Describes the full build. A reduced or mobile build holds fewer kernels."],
        "onnx_runtime": True,
        "max_ir_version": ceiling(wheel, '<ir_version: {}, opset_import: ["": 13]>'),
        "opset_range": [1, highest],
        "max_domain_opsets": {domain: top for domain, top in domains.items() if top is not None},
        "dynamic_shapes": True,
        "failures": failures(wheel, highest or 0),
        "ops": {key: found for key, found in ops.items() if found},
    }


def onnx_schemas() -> list[Facts]:
    return [
        {
            "domain": schema.domain,
            "name": schema.name,
            "since": schema.since_version,
            "inputs": [formal.type_str for formal in schema.inputs],
            "outputs": [formal.type_str for formal in schema.outputs],
            "type_parameters": [constraint.type_param_str for constraint in schema.type_constraints],
            "attributes": list(schema.attributes),
        }
        for schema in onnx.defs.get_all_schemas_with_history()
    ]


def extended_table(table: Facts, schemas: list[Facts]) -> Facts:
    """Names are only ever added, so a team's target that was valid once stays valid."""
    for schema in sorted(schemas, key=lambda schema: schema["since"]):
        if schema["domain"].startswith("com.ms.internal"):
            continue
        known = table.setdefault(key_of(schema), {})
        for field in ("inputs", "outputs"):
            if len(schema[field]) >= len(known.get(field, ())):
                known[field] = [name if name in schema["type_parameters"] else "" for name in schema[field]]
        for field in ("type_parameters", "attributes"):
            known[field] = sorted({*known.get(field, ()), *schema[field]})
    return dict(sorted(table.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("releases", nargs="+", metavar="RELEASE", help="such as 1.32")
    for release in parser.parse_args().releases:
        wheel = Wheel(release)
        registry = wheel.registry()
        facts = target_facts(release, wheel, registry)
        (DATA / f"{facts['id']}.json").write_text(one_per_line(facts) + "\n")
        table = extended_table(json.loads(OPERATOR_TABLE.read_text()), registry["schemas"] + onnx_schemas())
        OPERATOR_TABLE.write_text(one_per_line(table) + "\n")
        print(f"{facts['id']}: {len(facts['ops'])} operators, opsets to {facts['opset_range'][1]}")


if __name__ == "__main__":
    main()
