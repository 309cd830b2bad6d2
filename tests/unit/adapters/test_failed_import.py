import sys
import traceback

import pytest

from tb_debugger_plugin.adapters.common import imports


def test_a_failed_import_keeps_its_error_and_what_it_had_imported_is_hooked(tmp_path, monkeypatch, request):
    (tmp_path / "a_framework.py").write_text("")
    (tmp_path / "a_library.py").write_text("import a_framework\nraise ImportError('moved')")
    monkeypatch.syspath_prepend(tmp_path)
    hooked = []
    watcher = imports.ImportWatcher(
        {name: lambda name=name: hooked.append(name) for name in ("a_framework", "a_library")}
    )
    request.addfinalizer(watcher.stop)
    watcher.start()
    with pytest.raises(ImportError, match="moved") as raised:
        import a_library  # noqa: F401
    del sys.modules["a_framework"]
    assert hooked == ["a_framework"]
    assert sys.version_info < (3, 11) or imports.__file__ not in "".join(traceback.format_tb(raised.tb))
