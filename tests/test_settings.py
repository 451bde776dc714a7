import pytest

from nsa_plugin.settings import Settings


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("", ""),
        ("off", ""),
        ("1", "decode indexer metadata prefill split"),
        ("Prefill, decode", "decode prefill"),
    ],
)
def test_fast_takes_a_switch_or_a_list(text, parts, monkeypatch):
    monkeypatch.setenv("NSA_PLUGIN_FAST", text)
    assert sorted(Settings.from_env().fast) == parts.split()


@pytest.mark.parametrize(
    ("name", "text"), [("NSA_PLUGIN_FAST", "prefill,decod"), ("NSA_PLUGIN_ON_MISMATCH", "ignore")]
)
def test_a_typo_is_refused(name, text, monkeypatch):
    monkeypatch.setenv(name, text)
    with pytest.raises(ValueError, match=f"{name}='{text}' is not understood"):
        Settings.from_env()
