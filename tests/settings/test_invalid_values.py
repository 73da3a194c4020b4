import pytest

from dicomnode.settings import load_settings
from dicomnode.settings.file import list_exposed_secrets
from retrieval.errors import InputError


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data = ''", "data: .*empty"),
        ("data = '~nobody-at-all/data'", "data: there is no home directory"),
        ("[disk]\nbudget_gb = true", "disk.budget_gb: .*true or false"),
        ("[web]\nhost = 'localhost:8080'", "web.host: .*without a port"),
        ("[web.tokens]\nann = 'secret'", r"headed \[web.tokens.ann\]"),
        ("[web.tokens.administrator]\ntoken = 'secret'", "another name"),
        ("[rules]\nsend_to = 'PACS'", r"\[\[rules\]\]"),
        ("[web]\nport = " + "1" * 5000, "not valid TOML"),
    ],
    ids=lambda text: text[:24],
)
def test_invalid_value_is_refused(tmp_path, text, message):
    (file := tmp_path / "dicomnode.toml").write_text(text)
    with pytest.raises(InputError, match=message) as error_info:
        load_settings(file)
    assert "secret" not in str(error_info.value)


@pytest.mark.parametrize(
    ("text", "mode", "is_exposed"),
    [("", 0o644, False), ("web.token = 'x'", 0o644, True), ("web.token = 'x'", 0o640, False)],
)
def test_world_readable_token_is_reported(tmp_path, text, mode, is_exposed):
    (file := tmp_path / "dicomnode.toml").write_text(text)
    file.chmod(mode)
    assert list_exposed_secrets(load_settings(file), file) == [file] * is_exposed
