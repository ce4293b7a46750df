import re
from importlib import import_module
from pathlib import Path

import gemma4_ft
from gemma4_ft.findings import Code

PAGE = Path(__file__).parents[2] / "docs" / "findings.md"


def declared_codes():
    """Modules that never mention `Code(` are not imported, which spares loading torch."""
    root = Path(gemma4_ft.__file__).parent
    paths = [path for path in root.rglob("*.py") if "Code(" in path.read_text("utf-8")]
    modules = [import_module(".".join(path.relative_to(root.parent).with_suffix("").parts)) for path in paths]
    return {value for module in modules for value in vars(module).values() if isinstance(value, Code)}


def test_the_page_lists_each_code_once_with_its_severity():
    listed = re.findall(r"^\| `([a-z0-9-]+)` \| (error|warning) \|", PAGE.read_text("utf-8"), re.MULTILINE)
    declared = [(code.name, code.severity) for code in declared_codes()]
    assert set(listed) == set(declared)
    assert len(listed) == len(declared) == len(dict(declared))
