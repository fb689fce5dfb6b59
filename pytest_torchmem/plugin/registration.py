"""Registers the parts of the plugin that a run needs."""

import pytest

from pytest_torchmem.baselines.store import BaselineStore
from pytest_torchmem.plugin.options import Options
from pytest_torchmem.plugin.runtest import RuntestPlugin
from pytest_torchmem.plugin.session import SessionPlugin
from pytest_torchmem.plugin.stale_entries import StaleEntryPlugin


def register_plugins(
    config: pytest.Config, options: Options
) -> tuple[RuntestPlugin, SessionPlugin | None]:
    store = BaselineStore(options.baseline_dir)
    runtest, stale_entries = (
        RuntestPlugin(options, store),
        StaleEntryPlugin(store, measure_all=options.measure_all),
    )
    config.pluginmanager.register(runtest, "torchmem-runtest")
    if options.compare:
        config.pluginmanager.register(stale_entries, "torchmem-stale-entries")
    # xdist's workers only check tests; their controller reports and writes.
    session = (
        None
        if hasattr(config, "workerinput")
        else SessionPlugin(options, stale_entries.uncollected)
    )
    if session:
        config.pluginmanager.register(session, "torchmem-session")
    if session and options.reports:
        from pytest_torchmem.plugin.report_files import ReportFilesPlugin

        config.pluginmanager.register(
            ReportFilesPlugin(options.reports, session), "torchmem-reports"
        )
    return runtest, session
