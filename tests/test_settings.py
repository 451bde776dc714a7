import pytest

from nsa_plugin.settings import Settings

ALL = "decode indexer metadata prefill split"


@pytest.mark.parametrize(
    ("text", "on", "demanded"),
    [
        ("", ALL, ""),
        ("0", "", ""),
        ("off", "", ""),
        ("1", ALL, ALL),
        ("Prefill, decode", "decode prefill", "decode prefill"),
    ],
)
def test_fast_is_on_unless_a_switch_or_a_list_says_otherwise(text, on, demanded, monkeypatch):
    monkeypatch.setenv("NSA_PLUGIN_FAST", text)
    settings = Settings.from_env()
    assert (sorted(settings.fast), sorted(settings.demanded)) == (on.split(), demanded.split())


@pytest.mark.parametrize(
    ("name", "text"), [("NSA_PLUGIN_FAST", "prefill,decod"), ("NSA_PLUGIN_ON_MISMATCH", "ignore")]
)
def test_a_typo_is_refused(name, text, monkeypatch):
    monkeypatch.setenv(name, text)
    with pytest.raises(ValueError, match=f"{name}='{text}' is not understood"):
        Settings.from_env()
