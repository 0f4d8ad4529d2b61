import pytest

from admission.cli import main
from admission.policy import load_policy


def test_prints_a_policy_that_reads_back_the_same(tmp_path, capsys):
    given, printed = tmp_path / "given.yaml", tmp_path / "printed.yaml"
    given.write_text("memory:\n  budget: 0.5GB\nqueue:\n  max_wait: 30\n")
    assert main(["check", str(given)]) == 0
    output = capsys.readouterr().out
    assert "  budget: 500000000 B\n" in output
    assert "  host_budget: auto\n" in output
    assert "  size: 256 MiB\n" in output
    printed.write_text(output)
    assert load_policy(printed) == load_policy(given)


def test_a_bad_policy_gets_one_line_and_a_failing_status(tmp_path, capsys):
    path = tmp_path / "policy.yaml"
    path.write_text("mode: fast")
    assert main(["check", str(path)]) == 1
    assert capsys.readouterr() == (
        "",
        f"admission check: {path}, line 1: mode is 'fast'; "
        "expected enforce or observe\n",
    )


@pytest.mark.parametrize("argv", [[], ["check"], ["chekc", "policy.yaml"]])
def test_bad_arguments_get_one_line_and_a_failing_status(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert capsys.readouterr().err.count("\n") == 1
