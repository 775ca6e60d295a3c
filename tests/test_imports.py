"""No file of the package imports itself through others, even for the type checker alone."""

from graphlib import CycleError, TopologicalSorter

import grimp
import pytest


def test_imports_between_files_run_one_way():
    graph = grimp.build_graph("asyncqueue", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert "asyncqueue.api.app" in imports["asyncqueue"]
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))
