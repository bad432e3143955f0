"""Rewrites the table of ONNX ops in docs/ops.md from the importers that are registered.

python tools/list_onnx_ops.py
"""

import re
from collections import defaultdict
from pathlib import Path

from onnx import defs

from tensorweld.frontends.onnx import ops, schemas, table  # noqa: F401
from tensorweld.frontends.onnx.functions import has_body

PAGE = Path(__file__).parent.parent / "docs" / "ops.md"
TABLE = re.compile(r"\| ONNX family \|.*?\n(?=\n)", re.DOTALL)
SHORT_DOMAINS = {"": "", "com.microsoft": "ms."}


def qualified_name(domain, op_type):
    return SHORT_DOMAINS.get(domain, f"{domain}.") + op_type


def markdown():
    families = defaultdict(set)
    for key, versions in table.HANDLERS.items():
        module = versions[max(versions)].__module__.rpartition(".")[2]
        families[module.replace("_", " ").capitalize()].add(qualified_name(*key))
    rows = sorted(families.items())
    known = (s for s in defs.get_all_schemas() if s.since_version <= schemas.NEWEST_OPSET)
    others = {(s.domain, s.name): s for s in known if (s.domain, s.name) not in table.HANDLERS}
    by_body = {key for key, schema in others.items() if has_body(schema)}
    refused = {key for key in others.keys() - by_body if not key[0]}
    for name, keys in (("From their function bodies", by_body), ("Refused", refused)):
        rows.append((name, {qualified_name(*key) for key in keys}))
    lines = (f"| {name} | {', '.join(f'`{x}`' for x in sorted(names))} |\n" for name, names in rows)
    return "| ONNX family | Ops |\n|---|---|\n" + "".join(lines)


def updated(page):
    return TABLE.sub(lambda _: markdown(), page)


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
