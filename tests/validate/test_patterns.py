import pytest

from gemma4_ft.validate.arguments import argument_faults


def codes(pattern, value):
    schema = {"type": "object", "properties": {"x": {"type": "string", "pattern": pattern}}}
    return [code.name for code, _ in argument_faults({"x": value}, schema)]


@pytest.mark.parametrize(
    "pattern",
    ["(a{300}){300}", "a{99999}", "((a{50}[)]){50}){50,}", "(?x)(a{3 00}){3 00}", "(?R)a", "(" * 16 + "a" + ")+" * 16],
)
def test_a_pattern_that_would_unroll_hugely_is_never_compiled(pattern):
    assert codes(pattern, "a") == ["unusable-schema"]


@pytest.mark.parametrize(
    ("pattern", "value"),
    [
        (r"^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$", "123e4567-e89b-12d3-a456-426614174000"),
        (r"^(?:\p{Lu}\w{0,65535})(?=[(?]){1}\(?.$", "Zoë?"),
    ],
)
def test_ordinary_patterns_are_still_checked(pattern, value):
    assert (codes(pattern, value), codes(pattern, "!")) == ([], ["argument-mismatch"])
