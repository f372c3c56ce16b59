def test_runs_all_stages_and_leaves_no_files(home):
    (temporary_directory := home.root / "tmp").mkdir()
    result = home.run_program("clawback", "demo", env={"TMPDIR": str(temporary_directory)})
    read_record, sweep_record, learn_record, recall_record = result.lines
    assert (read_record["turns"], len(sweep_record["failures"])) == (7, 7)
    assert [operation["op"] for operation in learn_record["operations"]] == ["add", "add", "add", "hold"]
    assert "bash backup.sh" in recall_record["lessons"][0]["text"]
    assert "sample-not-real" not in result.out + result.err
    assert (list(temporary_directory.iterdir()), home.read_files()) == ([], {})
