"""The released commands, flags and JSON keys for review. Add to these, and never change them."""

import json

from pytest_torchmem.cli.main import torchmem
from tests.support.repositories import net


def has(keys, value):
    return set(keys.split()) <= set(value)


def test_commands_and_flags():
    for name, flags in {
        "diff": "--format --exit-code --baseline-dir",
        "log": "--report --figure --baseline-dir",
        "merge": "base ours theirs",
    }.items():
        assert has(flags, [flag for one in torchmem.commands[name].params for flag in one.opts])


def test_the_flag_of_pytest(pytester):
    pytester.runpytest("--help").stdout.fnmatch_lines(["*--torchmem-against=REV*"])


def test_the_keys_of_diffs_json(repo):
    commit = repo.commit(test_a=net(100))
    repo.write(**{"TestNet::test_a": net(141)})
    diff = repo.diff()
    assert has("torchmem_diff old new counts entries errors notes", diff)
    assert (diff["torchmem_diff"], diff["new"]) == (1, None)
    assert diff["old"] == {"revision": "HEAD", "commit": commit}
    counts = "conflict regressed lost removed changed improved added moved unchanged"
    assert has(counts, diff["counts"])
    (entry,) = diff["entries"]
    assert has("file test name device status moved_from old new findings causes remarks", entry)
    assert has("layers more_layers", entry)
    assert has("file test name device", entry["moved_from"])
    assert has("figures degrees ranges conflict", entry["old"].keys() & entry["new"].keys())
    assert has("figure old new of_degree", entry["findings"][0])
    assert has("layer figure old new", entry["layers"][0])


def test_the_keys_of_logs_json(repo):
    repo.commit(test_a=net(100))
    repo.torchmem("log", "--report=log.json")
    log = json.loads((repo.path / "log.json").read_bytes())
    assert (log["torchmem_log"], has("commit entries notes", log)) == (1, True)
    (entry,) = log["entries"]
    assert has("test name device removed_in conflict figures", entry)
    assert has("commit date subject amount degree", entry["figures"]["peak"][0])
