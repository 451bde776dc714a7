import pytest

from nsa_plugin.bench.prompts import read_tokens


def test_a_list_saved_on_windows_is_read_as_token_ids(tmp_path):
    file = tmp_path / "TOKENS.JSON"
    file.write_text("[5,\n17]\n", encoding="utf-8-sig", newline="\r\n")
    assert read_tokens(file, None, 100) == [5, 17]


@pytest.mark.parametrize("entry", ["17.0", '"17"', "null", "true", "[17]"])
def test_the_entry_that_is_no_token_is_named(entry, tmp_path):
    (tmp_path / "tokens.json").write_text(f"[5, {entry}]")
    with pytest.raises(ValueError) as caught:
        read_tokens(tmp_path / "tokens.json", None, 100)
    assert str(caught.value).endswith(f"entry 2 is no integer: {entry}")
