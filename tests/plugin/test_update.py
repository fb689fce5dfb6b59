from tests.plugin.project import failed_tests, measured, prose_of, summary_of


def test_new_then_recorded_then_regressed_then_accepted(project):
    project.write(measured("test_a"), "tests/test_net.py")
    result = project.run("--torchmem")
    result.assert_outcomes(passed=1)
    assert "test_a peak - 100.0 KiB new" in summary_of(result)
    assert "not gated until --torchmem-update" in prose_of(result)
    assert not (project.path / "baselines").exists()

    assert "wrote 1 baseline to baselines" in summary_of(project.record())
    assert project.peaks("tests/test_net.json") == {"test_a": 100}
    assert "test_a peak 100.0 KiB 100.0 KiB 0%" in summary_of(project.run("--torchmem"))

    result = project.run("--torchmem", kib=150)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["peak regressed: 100.0 KiB -> 150.0 KiB (+50.0%, tolerance 1%)"])
    project.run(kib=150).assert_outcomes(passed=1)

    project.follow_advice(result, kib=150)
    assert project.peaks("tests/test_net.json") == {"test_a": 150}


def test_an_improvement_passes_is_shown_and_is_recorded_only_on_request(project):
    project.write(measured("test_a"))
    project.record()
    result = project.run("--torchmem", kib=75)
    result.assert_outcomes(passed=1)
    assert summary_of(result)[1:] == [
        "test_a peak 100.0 KiB 75.0 KiB -25.0%",
        "1 improved",
        "--torchmem-update locks the improvements in",
    ]
    assert project.peaks() == {"test_a": 100}
    project.record(kib=75)
    assert project.peaks() == {"test_a": 75}


def test_a_renamed_test_or_file_cannot_lose_its_gate(project):
    path = project.write(measured("test_old"))
    project.record()
    project.write(measured("test_new"))
    result = project.run("--torchmem")
    result.assert_outcomes(failed=1)
    assert "no baseline for 'step' on cpu" in prose_of(result)
    project.follow_advice(result)
    assert project.peaks() == {"test_old": 100, "test_new": 100}

    path.rename(path.with_name("test_moved.py"))
    project.run("--torchmem").assert_outcomes(failed=1)


def test_a_figure_that_is_no_longer_measured_fails(project):
    source = "def test_a(torchmem):\n    with torchmem.measure(flops={}):\n        allocate()"
    project.write(source.format(True))
    project.record()
    project.write(source.format(False))
    result = project.run("--torchmem")
    result.stdout.fnmatch_lines(["flops has a baseline, but is no longer measured. flops=False*"])
    project.follow_advice(result)
    project.run("--torchmem").assert_outcomes(passed=1)


def test_an_update_within_tolerance_leaves_the_bytes_alone(project):
    project.write(measured("test_a"))
    project.record(kib=1000)
    project.edit(lambda tests: None)
    before = project.files()
    project.record(kib=1000 + 10)
    assert project.files() == before


def test_other_devices_neither_gate_nor_are_lost(project):
    project.write(measured("test_a"))
    project.record()
    project.edit(lambda tests: (step := tests["test_a"]["step"]).update(cuda=step.pop("cpu")))
    cuda = project.tests()["test_a"]["step"]["cuda"]
    project.run("--torchmem", kib=200).assert_outcomes(passed=1)
    project.record(kib=200)
    assert project.tests()["test_a"]["step"]["cuda"] == cuda
    assert project.peaks() == {"test_a": 200}


def test_baseline_false_keeps_a_test_out_of_baselines(project):
    project.write(
        measured("test_a")
        + "@pytest.mark.torchmem(baseline=False)\ndef test_varies():\n    allocate()"
    )
    project.record()
    assert project.peaks() == {"test_a": 100}
    result = project.run("--torchmem", kib=200)
    assert failed_tests(result) == {"test_a"}
    assert "1 regressed, 1 not compared" in summary_of(result)


def test_only_a_test_that_passes_and_finishes_is_saved(project):
    project.write("""
        pytestmark = pytest.mark.torchmem

        @pytest.fixture
        def bad_teardown():
            yield
            raise OSError

        def test_passes():
            allocate()

        def test_fails():
            assert allocate() is None

        def test_teardown_fails(bad_teardown):
            allocate()

        def test_skips():
            allocate()
            pytest.skip()

        @pytest.mark.xfail
        def test_xfails():
            assert allocate() is None

        @pytest.mark.xfail(strict=True)
        def test_passes_but_must_not():
            allocate()
    """)
    result = project.run("--torchmem-update")
    result.assert_outcomes(passed=2, failed=2, errors=1, skipped=1, xfailed=1)
    assert project.peaks() == {"test_passes": 100}
    assert "left out 2: only a test that passes is saved" in summary_of(result)


def test_a_run_that_checks_nothing_says_so(project):
    project.write("def test_plain(): pass")
    assert summary_of(project.run("--torchmem")) == ["no measurement was checked"]


def test_a_refused_call_does_not_use_up_its_name(project):
    project.write("""
        def test_a(torchmem):
            with pytest.raises(TypeError):
                torchmem.measure("x")
            with pytest.raises(ValueError):
                torchmem.measure_steps(allocate, steps=0)
            with torch.autograd.profiler.profile(), pytest.raises(RuntimeError):
                with torchmem.measure():
                    pass
            with torchmem.measure():
                allocate()
    """)
    project.record()
    assert list(project.tests()["test_a"]) == ["step"]
