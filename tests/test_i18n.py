"""The message catalogs are complete, and agree with the source that uses them."""

import ast
import logging
import pickle
import re
import string

import pytest

import inkfit
from inkfit.errors import DataError, format_names
from inkfit.i18n import LANGUAGE_VARIABLE, LANGUAGES, Message, join_messages, load_catalog
from testkit.files import ROOT

PACKAGE = ROOT / "src/inkfit"
CATALOG = load_catalog("en")
TEMPLATE_SUFFIXES = (".js", ".html", ".jinja")
_INKFIT_ERRORS = {
    name
    for path in PACKAGE.rglob("*.py")
    for name in re.findall(r"class (\w+Error)\(", path.read_text(encoding="utf-8"))
} - {"PageError"}  # it builds its own message


def get_placeholders(template):
    if isinstance(template, dict):
        return {"count"}.union(*map(get_placeholders, template.values()))
    fields = (field for _, field, _, _ in string.Formatter().parse(template) if field)
    return {re.split(r"[.\[]", field)[0] for field in fields}


def find_message_calls():
    """The location, callee and node of each call that takes a message or a code."""
    for path in sorted(PACKAGE.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Call) and node.args:
                callee = ast.unparse(node.func)
                is_log_call = re.fullmatch(r"(log|logger)\.(info|warning|error)", callee)
                if is_log_call or callee in {*_INKFIT_ERRORS, "Message", "translate"}:
                    yield f"{path.relative_to(PACKAGE)}:{node.lineno}", callee, node


@pytest.mark.parametrize("language", LANGUAGES[1:])
def test_every_code_is_translated_with_the_same_parameters(language):
    translations = load_catalog(language)
    assert translations.keys() ^ CATALOG.keys() == set()
    mismatched = [
        code
        for code, template in CATALOG.items()
        if get_placeholders(template) - {"count"}
        != get_placeholders(translations[code]) - {"count"}
    ]
    assert mismatched == []


def test_errors_and_log_calls_use_a_catalog_code_with_its_parameters():
    problems = []
    for location, callee, call in find_message_calls():
        first = call.args[0]
        if isinstance(first, ast.JoinedStr) and " " in ast.unparse(first):
            problems.append(f"{location}: an f-string is not translatable")
        elif isinstance(first, ast.Constant) and first.value != "%s":
            keywords = {keyword.arg for keyword in call.keywords}
            if "." in callee or first.value not in CATALOG:
                problems.append(f"{location}: expected a catalog code, found {first.value!r}")
            elif None not in keywords and not get_placeholders(CATALOG[first.value]) <= keywords:
                problems.append(f"{location}: missing a parameter of {first.value}")
    assert problems == []


def test_codes_in_source_and_catalog_match():
    paths = (path for path in PACKAGE.rglob("*") if path.suffix in (".py", *TEMPLATE_SUFFIXES))
    sources = {path: path.read_text(encoding="utf-8") for path in paths}
    text = "\n".join(sources.values())
    literals = set(re.findall(r"""(?<=["'`])[\w.-]+(?=["'`])""", text))
    # A computed code is written as its prefix and an expression: f"a.b.{name}" or `a.b.${name}`.
    prefixes = tuple(re.findall(r"""["'`](\w+\.(?:[\w-]+\.)*)(?:\$?\{|["'] ?~)""", text))
    assert [
        code for code in CATALOG if code not in literals and not code.startswith(prefixes)
    ] == []
    template_text = "\n".join(text for path, text in sources.items() if path.suffix != ".py")
    used = re.findall(r"""(?:\btranslate\(|data-i18n[\w-]*=)["']([\w.-]+\w)["']""", template_text)
    assert used
    assert set(used) - CATALOG.keys() == set()


def test_a_nested_message_renders_in_either_language_and_survives_pickling():
    error = DataError(
        join_messages([format_names("abc", 1), Message("errors.all_choices", choices=[1, 2])])
    )
    restored = pickle.loads(pickle.dumps(error))
    assert type(restored) is DataError
    assert str(restored) == "'a' and 2 more Choose from: 1, 2."
    assert restored.message.render("ko") == "'a' 외 2개 다음 중에서 고르세요: 1, 2."


def test_set_language_translates_errors_and_notes(monkeypatch, small_mnist, caplog):
    monkeypatch.setenv(LANGUAGE_VARIABLE, "en")  # restored after the test
    inkfit.set_language("ko")
    with pytest.raises(inkfit.InkfitError, match=r"[가-힣]") as caught:
        inkfit.load_data("missing")
    assert not re.search("[가-힣]", caught.value.message.render("en"))
    with caplog.at_level(logging.INFO, "inkfit"):
        inkfit.train(small_mnist[0], "mlp", epochs=1)
    assert caplog.messages
    assert all(re.search("[가-힣]", message) for message in caplog.messages)
    with pytest.raises(inkfit.InkfitError, match="'fr'"):
        inkfit.set_language("fr")
