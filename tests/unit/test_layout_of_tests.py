"""The tests keep to their own rules: shared code is in `support`, and each kind is what it says."""

import ast

from environment import ROOT

TESTS = ROOT / "tests"
KINDS = {"unit", "ranks", "commands", "server", "gpu"}


def nodes_of(file):
    return ast.walk(ast.parse(file.read_text(encoding="utf-8")))


def imported_by(file):
    """Return each part of each module name that `file` imports, or imports from."""
    names = []
    for node in nodes_of(file):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [node.module or "", *(alias.name for alias in node.names)]
    return {part for name in names for part in name.split(".")}


def test_every_test_module_is_in_the_folder_of_a_kind():
    assert {file.parent for file in TESTS.rglob("test_*.py")} == {TESTS / kind for kind in KINDS}


def test_nothing_imports_a_test_module_or_a_conftest():
    modules = {"conftest", *(file.stem for file in TESTS.rglob("test_*.py"))}
    assert [file for file in TESTS.rglob("*.py") if imported_by(file) & modules] == []


def test_scripts_and_benchmarks_import_nothing_from_the_tests():
    files = [*ROOT.glob("scripts/**/*.py"), *ROOT.glob("benchmarks/*.py")]
    assert files and [file for file in files if imported_by(file) & {"support", "tests"}] == []


def test_unit_tests_start_neither_ranks_nor_a_server():
    for file in TESTS.glob("unit/test_*.py"):
        functions = [node for node in nodes_of(file) if isinstance(node, ast.FunctionDef)]
        tests = [function for function in functions if function.name.startswith("test_")]
        fixtures = {argument.arg for test in tests for argument in test.args.args}
        assert not fixtures & {"ranks", "rank_pool"}, file
        assert not imported_by(file) & {"Server", "ComfyServer"}, file
