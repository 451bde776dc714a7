from nsa_plugin.cli import check


def test_the_table_keeps_versions_as_written_and_names_each_failure():
    failure = {"case": "one row", "error": "ValueError: no"}
    report = {
        "versions": {"python": "3.10", "triton": "3.60"},
        "gpu": "H200",
        "sglang_sees_plugin": True,
        "results": [
            {"op": "an_op_with_a_name_of_many_letters", "kernel": "a", "cases": 5, "failures": []},
            {"op": "softmax", "kernel": "my.module:f", "cases": 3, "failures": [failure]},
        ],
        "not_run": [],
        "problems": [],
        "verdict": "FAILED",
    }
    assert check._table(report).splitlines() == [
        "python                  3.10",
        "triton                  3.60",
        "GPU                     H200",
        "SGLang sees the plugin  yes",
        "",
        "op                                 kernel       passed",
        "an_op_with_a_name_of_many_letters  a            5/5",
        "softmax                            my.module:f  2/3",
        "FAILED softmax (my.module:f), one row: ValueError: no",
        "",
        "FAILED",
    ]
