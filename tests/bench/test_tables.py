"""The manual's tables, from reports whose gains can be worked out by hand."""

import json
import shutil

import pytest

from benchmarks import manual, published, served_tables
from benchmarks.tables import gains, main, read

RUN = {"tp": 8, "layers": 4, "model_layers": 4, "gpu": "H200", "sglang": "1.0.1", "flags": ""}


def result(first_tokens, rounds=(), links=0, **more):
    return {
        "first_token_ms": {load: {"median": ms, "min": 1} for load, ms in first_tokens.items()},
        "modelled_first_token_ms": {
            load: {"total": ms + links} for load, ms in first_tokens.items() if links
        },
        "round_ms": {load: {"median": ms} for load, ms in dict(rounds).items()},
        **more,
    }


@pytest.fixture
def save(tmp_path):
    def save(model, results, **changes):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.json"
        path.write_text(json.dumps(RUN | {"model": model, "results": results} | changes))
        return str(path)

    return save


def rows(text):
    """Return the cells of each table's rows, with a plain x for the multiplication sign."""
    lines = text.replace("\N{MULTIPLICATION SIGN}", "x").splitlines()
    cells = [line.split("|")[1:-1] for line in lines if line.startswith("| ")]
    return ["|".join(cell.strip() for cell in row) for row in cells]


def test_models_share_tables_and_separate_runs_are_joined(save, capsys):
    stock = save("v32", {"stock": result({"128K": 9000, "8K": 300}, {"1x8K": 9}, links=1000)})
    fast = save("v32", {"fast": result({"8K": 200, "128K": 3000}, {"1x8K": 10}, links=1000)})
    both = {
        "stock": result({"32K": 1000}),
        "fast": result({"32K": 800}),
        "plugin": result({"1": 1}),
    }
    main([stock, fast, save("glm-5.3", both, tp=4, layers=2, flags="--kv-cache-dtype fp8_e4m3")])
    text, glm = capsys.readouterr().out, "GLM-5.3, FP8 KV, TP 4, 2 of 4 layers"
    assert rows(text) == [
        "Model|8K|32K|128K",
        "V3.2|1.50x (1.08x)||3.00x (2.50x)",
        f"{glm}||1.25x|",
        "Model|Prompt|Stock|Fast|Gain|"
        "Stock, links modelled|Fast, links modelled|Gain, links modelled",
        "V3.2|8K|300|200|1.50x|1,300|1,200|1.08x",
        "|128K|9,000|3,000|3.00x|10,000|4,000|2.50x",
        f"{glm}|32K|1,000|800|1.25x|||",
        "Model|Load|Stock|Fast|Gain",
        "V3.2|1 x 8K|9.00|10.00|**0.90x**",
    ]
    assert text.endswith(f"Measured on H200 with SGLang 1.0.1: V3.2; {glm}.\n")


def test_gpu_time_an_unfinished_column_and_unlike_flags_are_shown(save, capsys):
    stock = save("v4.1", {"stock": result({"8K": 200, "32K": 900}, gpu_first_token_ms={"8K": 100})})
    ours = {"plugin": result({"8K": 100}, gpu_first_token_ms={"8K": 80})}
    ours = save("v4.1", ours, flags="--page-size 1", failures={"plugin": "ended"})
    main([f"Mine={stock}", f"Mine={ours}", "--column", "plugin"])
    output = capsys.readouterr()
    assert rows(output.out)[-2:] == ["Mine|8K|200|100|2.00x|100|80|1.25x", "|32K|900|||||"]
    assert "For Mine, stock and plugin had different flags" in output.out
    assert "the plugin column was not finished" in output.err


@pytest.mark.parametrize(
    ("results", "changes", "message"),
    [
        ({"stock": result({"8192": 2})}, {}, "already has a figure for stock at 8192"),
        (
            {"fast": result({"8K": 2})},
            {"gpu": "H100"},
            "ran on H100 with SGLang 1.0.1, and on H200",
        ),
        ({"fast": {"round_ms": {"1x8K": 2}}}, {}, "is not a report of nsa-plugin bench"),
    ],
)
def test_reports_that_cannot_be_joined_are_refused(results, changes, message, save, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([save("v32", {"stock": result({"8K": 1})}), save("v32", results, **changes)])
    assert message in capsys.readouterr().err


def test_each_load_meets_the_faster_of_two_runs_of_stock(save):
    both = {
        "stock": result({"2K": 160, "8K": 180, "32K": 900}, gpu_first_token_ms={"2K": 30}),
        "fast": result({"2K": 40, "8K": 120, "32K": 450}, gpu_first_token_ms={"2K": 25}),
    }
    (own,) = read([save("v4.1", both)], "fast")
    with_graphs = {"stock": result({"512": 9, "2K": 50, "8K": 200, "32K": 900})}
    (graphed,) = read([save("v4.1", with_graphs)], "fast")
    best = served_tables.over_faster_stock(own, graphed)
    assert rows(gains([best], "fast"))[1:] == ["V4.1|1.25x|1.50x|2.00x"]
    assert rows(served_tables.beside_two_rivals(own, graphed))[1:] == [
        "2K|160|50|40|4.00x|1.25x|1.20x",
        "8K|180|200|120|1.50x|1.50x|",
        "32K|900|900|450|2.00x|2.00x|",
    ]


def test_deterministic_inference_is_shown_as_a_cost(save):
    times = {"stock": (500, 10), "deterministic": (600, 25)}
    columns = {name: result({"8K": first}, {"1x8K": each}) for name, (first, each) in times.items()}
    table = served_tables.deterministic(read([save("v32", columns)], "deterministic"))
    assert rows(table)[1:] == [
        "V3.2|First token, 8K|500.0|600.0|1.20x",
        "|Round, 1 x 8K|10.0|25.0|2.50x",
    ]


def turn(wall, gpu, span, host, in_graph):
    figures = {"turn_ms": {"median": wall}, "turn_host_ms": {"median": host}}
    figures |= {"gpu_turn_ms": gpu, "turn_span_ms": span, "turn_in_graph": in_graph}
    return {key: {"8x128K+512": figure} for key, figure in figures.items()}


def test_the_manual_takes_from_further_reports_only_what_a_models_own_lacks(
    save, tmp_path, monkeypatch
):
    results = shutil.copytree(published.RESULTS, tmp_path / "results")
    monkeypatch.setattr(published, "RESULTS", results)
    monkeypatch.setitem(published.FURTHER_LOADS, "v4-flash", ("v4-flash-turns",))
    page = "".join(f"<!-- {m} -->\n<!-- end -->\n" for m in ("turns", "turn_pace", "rounds"))
    stock = turn(300, 40, 240, 250, False)
    own = {"stock": result({"8K": 300}, {"1x8K": 12}), "fast": result({"8K": 200}, {"1x8K": 10})}
    further = {
        "stock": result({}, {"64x128K": 30, "1x8K": 99}, **stock),
        "fast": result({}, {"64x128K": 20, "1x8K": 9}, **turn(100, 20, 30, 25, True)),
    }
    eager = {"stock": result({}, **stock), "fast": result({}, **turn(400, 20, 300, 500, False))}
    shutil.copy(save("v4-flash", own), results / "v4-flash.json")
    shutil.copy(save("v4-flash", further), results / "v4-flash-turns.json")
    flags = "--cuda-graph-backend-prefill disabled"
    shutil.copy(save("v4-flash", eager, flags=flags), results / "v4-flash-turns-eager.json")
    assert set(rows(manual.filled(page))) >= {
        "V4-Flash|8 x 128K + 512|300|100|3.00x|40|20|2.00x",
        "V4-Flash, no graphs|8 x 128K + 512|300|400|**0.75x**|40|20|2.00x",
        "V4-Flash|8 x 128K + 512|no → yes|250 → 25|10.00x|240 → 30|6.00 → 1.50",
        "V4-Flash, no graphs|8 x 128K + 512|no → no|250 → 500|**0.50x**|240 → 300|6.00 → 15.00",
        "V4-Flash|1 x 8K|12.00|10.00|1.20x|||",
        "|64 x 128K|30.00|20.00|1.50x|||",
    }
